import shutil
from contextlib import ExitStack

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from support import find_free_port, run_in_background, skip_or_fail, wait_until

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# The timeout only keeps a failing test from hanging.
TIMEOUT_MILLISECONDS = 120_000

expect.set_options(timeout=TIMEOUT_MILLISECONDS)


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        skip_or_fail(
            "chromium is not on PATH; install it with your package manager,"
            " such as `sudo apt-get install chromium`"
        )
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def page(chromium):
    """A page that fails the test on a script error, a CSP violation or an external request."""
    errors = []

    def check_console_message(message):
        if "Security Policy" in message.text:
            errors.append(message.text)

    def check_request(request):
        if "//127.0.0.1:" not in request.url:
            errors.append(request.url)

    with chromium.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", check_console_message)
        page.on("request", check_request)
        yield page
    assert errors == []


@pytest.fixture
def start_console():
    """A function that starts `oddmill ui`, and returns a client that sends its own Origin."""
    with ExitStack() as stack:

        def start_process(fixture, *options, **environment):
            port = find_free_port()
            url = f"http://127.0.0.1:{port}"
            process = stack.enter_context(
                run_in_background(fixture, "ui", "--port", port, *options, **environment)
            )
            client = stack.enter_context(
                httpx.Client(base_url=url, headers={"origin": url}, timeout=120, trust_env=False)
            )
            wait_until(lambda: client.get("/static/icon.svg"))
            client.url = url
            client.process = process
            return client

        yield start_process
