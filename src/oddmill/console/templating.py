"""The Jinja environment of the console, with autoescaping, and its formatting filters."""

import re
from typing import Any

import jinja2
from markupsafe import Markup, escape

from oddmill.audit.lineage_tree import format_display_time
from oddmill.console import charts


def format_sentence(text: str) -> Markup:
    """Capitalize, punctuate and escape a message, and convert its backticks to <code>."""
    # A first word with other characters is a name, such as a filename, and keeps its case.
    text = re.sub(r"^[a-z](?=[a-z']* )", lambda match: match[0].upper(), text)
    if not text.endswith((".", "?")):
        text += "."
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def format_value(value: Any) -> str:
    """Format the value of a table cell for display."""
    if value is None:
        return "missing"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    return str(value)


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return, for example, "1,200 rows". `plural` defaults to `noun` with an "s"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("oddmill.console"),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    "format_count": format_count,
    "format_percent": format_percent,
    "format_sentence": format_sentence,
    "format_time": format_display_time,
    "format_value": format_value,
}
TEMPLATES.globals["charts"] = charts
