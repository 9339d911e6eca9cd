"""Renders a version's model card as one self-contained HTML page."""

import base64
from pathlib import Path
from typing import Any

import jinja2
from tabulate import tabulate

from oddmill.audit.lineage_tree import build_lineage_tree
from oddmill.registry.versions import Version
from oddmill.training.report import Evaluation

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("oddmill.audit"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_model_card(version: Version, lineage: dict[str, Any]) -> bytes:
    """Return the UTF-8 page for `version`, whose `lineage` is from `get_version_lineage`."""
    evaluation = Evaluation.model_validate(lineage["evaluation"])
    tables = [str(evaluation.leaderboard)]
    if evaluation.hidden_types:
        tables.append(evaluation.format_unseen_type_table())
    column_table = ""
    if columns := lineage["settings"]["columns"]:
        column_table = tabulate(columns.items(), ["column", "used as"], disable_numparse=True)
    plots = [
        (Path(file).stem, base64.b64encode(version.read_file(file)).decode())
        for file in version.registration.files
        if file.endswith(".png")
    ]
    page = _TEMPLATES.get_template("model_card.html").render(
        title=f"{version.registration.name}, version {version.number}",
        sections=build_lineage_tree(lineage).children,
        tables=tables,
        plots=plots,
        column_table=column_table,
    )
    return page.encode()
