"""The lineage page: the lineage graph, the verification status and the audit bundle."""

import re
import tempfile
import time
from datetime import UTC
from pathlib import Path
from typing import Any

from starlette.responses import Response

from oddmill.audit.bundle import export_bundle
from oddmill.audit.lineage import get_lineage_at, get_version_lineage
from oddmill.audit.prediction import get_prediction_lineage
from oddmill.audit.status import parse_datetime
from oddmill.console.lineage_graph import build_lineage_graph
from oddmill.console.prediction_view import build_prediction_view
from oddmill.console.request_context import RequestContext, make_redirect, sanitize_local_path
from oddmill.errors import OddmillError
from oddmill.registry.versions import VersionRegistry

_VERIFICATION_JOB_KEY = "verify"
_VERIFICATION_TTL_SECONDS = 600


def render_lineage(context: RequestContext) -> Response:
    """Render the page. An error is shown with the verification, which may identify its cause."""
    console = context.console
    query = context.get_text("q")
    latest_version = None
    lineage = None
    graph = None
    error = None
    try:
        state = context.versions.ledger.get_state()
        latest_version = state.latest
        if latest_version or query:
            lineage = _find_lineage(context.versions, query or str(state.champion or state.latest))
            graph = build_lineage_graph(lineage)
    except OddmillError as lineage_error:
        error = lineage_error
    inputs = (
        context.versions.ledger.database.get_change_token(),
        time.time() // _VERIFICATION_TTL_SECONDS,
    )
    verification = console.jobs.get_latest_result(
        _VERIFICATION_JOB_KEY, console.subprocesses.verify_project, inputs, timeout=0
    )
    selected_step = graph.select_step(context.get_text("node")) if graph else None
    shows_prediction = selected_step is not None and selected_step.kind == "prediction"
    return context.render_page(
        "lineage",
        409 if error else 200,
        error=error,
        query=query,
        latest_version=latest_version,
        lineage=lineage,
        graph=graph,
        selected_step=selected_step,
        prediction=build_prediction_view(context, query) if shows_prediction else None,
        verification=verification,
        refresh_seconds=1 if verification.is_stale else None,
    )


def restart_verification(context: RequestContext) -> Response:
    context.console.jobs.invalidate_result(_VERIFICATION_JOB_KEY)
    return make_redirect(sanitize_local_path(context.get_text("next")))


def serve_bundle(context: RequestContext) -> Response:
    """Return the audit bundle without rows. Only `oddmill export --with-rows` exports those."""
    number = context.get_integer("number") or 0
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "bundle.zip")
        export_bundle(context.versions, number, path, with_rows=False)
        headers = {"content-disposition": f'attachment; filename="version-{number}-audit.zip"'}
        return Response(path.read_bytes(), 200, headers, "application/zip")


def _find_lineage(versions: VersionRegistry, query: str) -> dict[str, Any]:
    """`query` is a version number, a time or a prediction id."""
    if match := re.fullmatch(r"(?:v|version )?([0-9]{1,15})", query, re.IGNORECASE):
        return get_version_lineage(versions, int(match[1]))
    if re.match(r"[0-9]{4}-", query):
        return get_lineage_at(versions, parse_datetime(query, UTC))
    return get_prediction_lineage(versions, query)
