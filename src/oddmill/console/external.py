"""The pages of external tools: the Data Docs, and the UIs of MLflow and Prefect."""

import re
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response

from oddmill.console.request_context import RequestContext, make_redirect
from oddmill.project.factories import open_mlflow_store
from oddmill_flows.embedded import get_password_path
from oddmill_flows.schedule import get_active_schedule

_TOOL_NAMES = ("mlflow", "prefect")
# The Data Docs have inline styles and no scripts.
_DATA_DOCS_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
    )
}


def serve_data_docs(context: RequestContext) -> Response:
    page_name = context.get_text("page")
    path = context.project.paths.reports / "data_docs" / f"{page_name}.html"
    if re.fullmatch(r"\w{1,64}", page_name) and path.is_file():
        return HTMLResponse(path.read_bytes(), headers=_DATA_DOCS_HEADERS)
    return context.render_page("no_docs", 404)


def render_external_ui(context: RequestContext) -> Response:
    """Redirect to the tool's UI if it is running, and otherwise offer to start it."""
    tool_name = context.get_choice("name", _TOOL_NAMES)
    project = context.project
    future = context.console.subprocesses.server_urls.get(tool_name)
    is_starting = future is not None and not future.done()
    start_error = future.exception() if future and not is_starting else None
    url = future.result() if future and not (is_starting or start_error) else None
    if tool_name == "prefect" and (schedule := get_active_schedule(project)) and "port" in schedule:
        url = f"http://127.0.0.1:{schedule['port']}"
    if shared_url := project.services.get_server_url(tool_name):
        url = shared_url.removesuffix("/api")
    if url:
        url += _get_version_path(context, tool_name)
    response = context.render_page(
        "external",
        tool_name=tool_name,
        url=url,
        is_starting=is_starting,
        error=str(start_error) if start_error else None,
        can_start=_can_start_server(context),
        tracking_uri=open_mlflow_store(project).address,
        password_path=None if shared_url else get_password_path(project),
    )
    # The embedded Prefect needs a password, so its page shows the file and does not redirect.
    if is_starting or (url and (shared_url or tool_name == "mlflow")):
        response.headers["refresh"] = "2" if is_starting else f"0; url={url}"
    return response


def start_external_ui(context: RequestContext) -> Response:
    if not _can_start_server(context):
        raise HTTPException(403, "a console with a token cannot start other servers")
    tool_name = context.get_choice("name", _TOOL_NAMES)
    context.console.subprocesses.start_server(tool_name)
    return make_redirect(f"/open/{tool_name}", version=context.get_integer("version"))


def _can_start_server(context: RequestContext) -> bool:
    """Both UIs can modify records, and neither checks the console's token."""
    return not (context.console.is_read_only or context.console.address.token)


def _get_version_path(context: RequestContext, tool_name: str) -> str:
    """Return the URL path of the requested version in the tool's UI."""
    number = context.get_integer("version")
    if number is None:
        return "/"
    registration = context.versions.get_version(number).registration
    if tool_name == "mlflow":
        return f"/#/models/{quote(registration.name)}/versions/{number}"
    return f"/runs/flow-run/{registration.prefect_run}" if registration.prefect_run else "/"
