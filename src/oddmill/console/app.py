"""The console's Starlette application and its entry point."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from oddmill.console import external, lineage, overview, review, versions
from oddmill.console.access import TOKEN_VARIABLE, AuthMiddleware
from oddmill.console.background import INTERNAL_ERROR_MESSAGE
from oddmill.console.request_context import RequestContext, render_error_page
from oddmill.console.state import Console
from oddmill.errors import OddmillError
from oddmill.project.context import Project
from oddmill.serving.access import validate_listen_address
from oddmill.serving.server import run_asgi_app

_MAX_FORM_BYTES = 64 << 10

type Handler = Callable[[RequestContext], Response]

logger = logging.getLogger("oddmill")


def run_console(project: Project, host: str, port: int, read_only: bool) -> None:
    """Serve the console of `project` until SIGINT or SIGTERM."""
    address = validate_listen_address(host, port, TOKEN_VARIABLE)
    with closing(Console(project.root, address, read_only)) as console:
        mode = "It is read-only." if read_only else f"Changes are signed by {console.actor}."
        console.warm_up()
        run_asgi_app(create_app(console), address, f"The console is at {address.url}\n{mode}")


def create_app(console: Console) -> Starlette:
    auth = AuthMiddleware(console)

    def make_route(path: str, get: Handler | None = None, post: Handler | None = None) -> Route:
        candidates = {"GET": get, "HEAD": get, "POST": post}
        handlers = {method: handler for method, handler in candidates.items() if handler}
        return Route(path, _make_endpoint(console, handlers), methods=list(handlers))

    async def handle_http_exception(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = "there is no such page" if error.status_code == 404 else error.detail
        return render_error_page(console, request, message, error.status_code)

    return Starlette(
        routes=[
            make_route("/", overview.render_overview, overview.handle_action),
            make_route("/review", review.render_review, review.handle_action),
            make_route("/predictions/{id}/media", review.serve_media),
            make_route("/versions", versions.render_version),
            make_route("/versions/{number}", versions.render_version, versions.handle_action),
            make_route("/versions/{number}/bundle.zip", lineage.serve_bundle),
            make_route("/lineage", lineage.render_lineage),
            make_route("/verify", post=lineage.restart_verification),
            make_route("/data-docs/{page}.html", external.serve_data_docs),
            make_route("/open/{name}", external.render_external_ui, external.start_external_ui),
            make_route("/login", post=auth.log_in),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ],
        middleware=[Middleware(auth.wrap_app)],
        exception_handlers={HTTPException: handle_http_exception},
        max_body_size=_MAX_FORM_BYTES,
    )


def _make_endpoint(
    console: Console, handlers: dict[str, Handler]
) -> Callable[[Request], Awaitable[Response]]:
    """Return an endpoint that runs the handler of the request's method on a worker thread."""

    async def handle_request(request: Request) -> Response:
        is_form = request.method == "POST"
        fields = await request.form(max_files=0) if is_form else request.query_params
        parameters = {name: str(value) for name, value in fields.items()}
        context = RequestContext(console, request, parameters)
        try:
            return await run_in_threadpool(handlers[request.method], context)
        except HTTPException:
            raise
        except OddmillError as error:
            return render_error_page(console, request, str(error), 409, error.code)
        except OSError as error:
            return render_error_page(console, request, str(error), 409)
        except Exception:
            logger.exception(f"Unhandled exception in a request to {request.url.path!r}.")
            return render_error_page(console, request, INTERNAL_ERROR_MESSAGE, 500)

    return handle_request
