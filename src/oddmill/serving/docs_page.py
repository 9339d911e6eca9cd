"""The /docs page. It is static HTML, because OpenAPI viewers load scripts from other hosts."""

import json
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("oddmill.serving"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_docs_page(spec: dict[str, Any]) -> str:
    """Return the HTML that lists the paths and the record fields of the OpenAPI `spec`."""
    record_schema = spec["components"]["schemas"]["Record"]
    example = json.dumps(record_schema.get("examples", []), indent=1, ensure_ascii=False)
    template = _TEMPLATES.get_template("docs.html")
    return template.render(spec=spec, record_schema=record_schema, example=example)
