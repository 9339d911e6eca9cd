// Adds keyboard shortcuts and periodic refresh. Every page also works without JavaScript.

addEventListener("keydown", (event) => {
  const isTyping = event.target.closest("input, textarea, select");
  if (isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = CSS.escape(event.key.toLowerCase());
  document.querySelector(`[aria-keyshortcuts="${key}"]`)?.click();
});

// Prevents double submission, which could repeat a change or annotate the same row twice.
addEventListener("submit", (event) => {
  if (document.body.classList.contains("submitting")) event.preventDefault();
  else if (event.target.method === "post") document.body.classList.add("submitting");
});
addEventListener("pageshow", () => document.body.classList.remove("submitting"));

const main = document.querySelector("main");
let renderedHtml = main.innerHTML;

function listFocusableElements() {
  return [...main.querySelectorAll("a, button, input, summary, [tabindex]")];
}

function isUserInteracting() {
  const inputs = [...main.querySelectorAll("input")];
  const hasEdits = inputs.some((input) => input.value !== input.defaultValue);
  return hasEdits || !getSelection().isCollapsed || document.body.classList.contains("submitting");
}

// Preserves the focus and the open state of each <details> element.
function replaceContent(newMain) {
  const { activeElement } = document;
  const focused = listFocusableElements().includes(activeElement) && activeElement;
  const openStates = [...main.querySelectorAll("details")].map(({ id, open }) => [id, open]);
  renderedHtml = newMain.innerHTML;
  main.replaceChildren(...newMain.childNodes);
  for (const [id, open] of openStates) document.getElementById(id)?.toggleAttribute("open", open);
  if (!focused) return;
  const matchesFocused = (element) =>
    focused.id ? element.id === focused.id : element.isEqualNode(focused);
  (listFocusableElements().find(matchesFocused) ?? main).focus({ preventScroll: true });
}

async function refreshPeriodically() {
  let intervalSeconds = main.dataset.refresh;
  while (intervalSeconds) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * intervalSeconds));
    if (document.hidden) continue;
    const html = await fetch(location.href).then((response) => response.text(), () => "");
    const newMain = new DOMParser().parseFromString(html, "text/html").querySelector("main");
    document.querySelector(".offline").hidden = Boolean(newMain);
    if (!newMain || isUserInteracting()) continue;
    intervalSeconds = newMain.dataset.refresh;
    if (newMain.innerHTML !== renderedHtml) replaceContent(newMain);
  }
}

refreshPeriodically();
