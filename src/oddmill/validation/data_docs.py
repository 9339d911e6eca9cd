"""Data Docs: a self-contained Great Expectations report for each batch, and their index."""

import html
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from oddmill.dataset.snapshot import BatchCheck
from oddmill.io.files import write_bytes

_TEMPLATES = Environment(
    loader=PackageLoader("oddmill.validation"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)

# Great Expectations escapes some values and not others. So user data passes through it with
# private-use characters in place of markup characters, and is escaped afterwards.
_MASK_TABLE = str.maketrans("<>&\"'$", "\ue000\ue001\ue002\ue003\ue004\ue005")
_ESCAPE_TABLE = {mask: html.escape(chr(character)) for character, mask in _MASK_TABLE.items()}
_SCRIPT_ELEMENT = re.compile(r"<script\b.*?</script>", re.DOTALL)


def mask_markup(value: Any) -> Any:
    """Return the JSON `value` with private-use characters for the markup in its strings."""
    if isinstance(value, dict):
        return {key: mask_markup(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_markup(item) for item in value]
    if isinstance(value, float):
        return float(value)  # A NumPy float would be rendered as a dash.
    return value.translate(_MASK_TABLE) if isinstance(value, str) else value


def write_batch_page(path: Path, title: str, failures: list[str], sections: list[str]) -> None:
    """Write the report of one batch to `path`.

    `title` and `failures` are plain text. `sections` are HTML that Great Expectations rendered
    from values that went through `mask_markup`.
    """
    sanitized_html = _SCRIPT_ELEMENT.sub("", "".join(sections)).translate(_ESCAPE_TABLE)
    _write_page(path, "batch.html", title=title, failures=failures, sanitized_html=sanitized_html)


def write_index_page(directory: Path, checks: list[BatchCheck]) -> None:
    """Write a table of `checks`, newest first, with links to the reports in `directory`."""
    linked_ids = {check.id for check in checks if (directory / f"{check.id}.html").exists()}
    path = directory / "index.html"
    _write_page(path, "index.html", title="Data Docs", checks=checks, linked_ids=linked_ids)


def _write_page(path: Path, template_name: str, **context: object) -> None:
    write_bytes(path, _TEMPLATES.get_template(template_name).render(context).encode())
