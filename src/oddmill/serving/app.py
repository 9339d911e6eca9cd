"""The ASGI application of the scoring server: routes, access control and request limits."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qs

import orjson
from starlette.exceptions import HTTPException
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from oddmill.io import http
from oddmill.io.http import HTTPError
from oddmill.serving import metrics
from oddmill.serving.access import AccessPolicy
from oddmill.serving.openapi import build_openapi_spec
from oddmill.serving.service import ScoringService

TOKEN_VARIABLE = "ODDMILL_TOKEN"

_PUBLIC_PATHS = ("/ping", "/health")
_NON_MLFLOW_FIELDS = ("prediction_id", "id")
_ERROR_HEADERS_BY_STATUS = {
    401: ((b"www-authenticate", b"Bearer"),),
    503: ((b"retry-after", b"1"),),
}

logger = logging.getLogger("oddmill")


class Request(NamedTuple):
    headers: dict[bytes, bytes]
    query_string: bytes
    receive: Receive

    def get_query_parameter(self, name: str) -> str | None:
        """Return the value of `name`, or None. Raises HTTPError if the parameter is repeated."""
        if not self.query_string:
            return None
        query = parse_qs(self.query_string.decode("latin-1"), keep_blank_values=True)
        values = query.get(name, [])
        if len(values) > 1:
            raise HTTPError(400, f"query parameter {name} is repeated", code="invalid_query")
        return values[0] if values else None


class Response(NamedTuple):
    body: bytes
    status: int = 200
    content_type: str = "application/json"
    headers: tuple[tuple[bytes, bytes], ...] = ()


type Handler = Callable[[Request], Awaitable[Response]]


@dataclass
class _Endpoint:
    """Adapts a handler to ASGI, with the access checks, error responses and metrics.

    Starlette's own adapter, with its Request and Response, costs about a fifth of the throughput
    of single-row requests.
    """

    handler: Handler
    access: AccessPolicy
    server_metrics: metrics.ServerMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        request = Request(dict(scope["headers"]), scope["query_string"], receive)
        try:
            self._check_access(scope["path"], request.headers)
            response = await self.handler(request)
        except HTTPError as error:
            response = _make_error_response(error)
        except Exception:
            logger.exception(f"Unhandled exception in a request to {scope['path']!r}.")
            response = _make_error_response(
                HTTPError(500, "internal server error; see the server's log", code="internal_error")
            )
        headers = [(b"content-type", response.content_type.encode()), *response.headers]
        await send({"type": "http.response.start", "status": response.status, "headers": headers})
        await send({"type": "http.response.body", "body": response.body})
        self.server_metrics.record_request(
            scope["route"].path if "route" in scope else "other",
            response.status,
            time.perf_counter() - start_time,
        )

    def _check_access(self, path: str, headers: dict[bytes, bytes]) -> None:
        if not self.access.is_host_allowed(headers):
            raise HTTPError(
                403,
                f"the Host header must be localhost unless {TOKEN_VARIABLE} is set",
                code="host_not_allowed",
            )
        if path not in _PUBLIC_PATHS and not self.access.is_authorized(headers):
            raise HTTPError(
                401, "send the token as `Authorization: Bearer TOKEN`", code="invalid_token"
            )


class ScoringApp:
    """Serves `service` over HTTP. Health checks need no token, even if `access` requires one."""

    def __init__(self, service: ScoringService, access: AccessPolicy) -> None:
        self._service = service
        self._access = access
        self._requests_in_flight = 0
        self._bytes_in_flight = 0
        routes = [
            Route(path, self._make_endpoint(handler), methods=[method])
            for method, path, handler in (
                ("POST", "/score", self._handle_score),
                ("POST", "/invocations", self._handle_invocations),
                ("GET", "/ping", self._handle_health),
                ("GET", "/health", self._handle_health),
                ("GET", "/version", self._handle_version),
                ("GET", "/metrics", self._handle_metrics),
                ("GET", "/openapi.json", self._handle_openapi),
                ("GET", "/docs", self._handle_docs),
                ("GET", "/", self._handle_docs),
            )
        ]
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With this key, the router raises 404 and 405 instead of responding in plain text.
        scope["app"] = self
        try:
            await self._router(scope, receive, send)
        except HTTPException as error:
            await self._make_endpoint(partial(_handle_routing_error, error))(scope, receive, send)

    def _make_endpoint(self, handler: Handler) -> _Endpoint:
        return _Endpoint(handler, self._access, self._service.metrics)

    async def _score_request(self, request: Request, explain: bool = False) -> dict[str, Any]:
        """Read and score the body. Its bytes are in flight from arrival until scoring ends."""
        if int(request.headers.get(b"content-length", 0)) > http.MAX_BODY_BYTES:
            raise _make_body_size_error()
        if self._requests_in_flight >= http.MAX_REQUESTS_IN_FLIGHT:
            raise _make_overload_error()
        chunks: list[bytes] = []
        body_size = 0
        has_more_body = True
        self._requests_in_flight += 1
        try:
            async with asyncio.timeout(http.BODY_TIMEOUT_SECONDS):
                while has_more_body:
                    message = await request.receive()
                    if message["type"] != "http.request":
                        raise HTTPError(
                            400,
                            "the connection closed before the end of the body",
                            code="incomplete_body",
                        )
                    chunks.append(message["body"])
                    body_size += len(chunks[-1])
                    self._bytes_in_flight += len(chunks[-1])
                    has_more_body = message.get("more_body", False)
                    if body_size > http.MAX_BODY_BYTES:
                        raise _make_body_size_error()
                    if self._bytes_in_flight > http.MAX_BYTES_IN_FLIGHT:
                        raise _make_overload_error()
            body = b"".join(chunks)
            chunks.clear()
            return await self._service.predict(
                body,
                request.headers.get(b"content-type", b""),
                explain,
                request.get_query_parameter("per"),
            )
        except TimeoutError:
            raise HTTPError(
                408,
                f"the body must arrive within {http.BODY_TIMEOUT_SECONDS} seconds",
                code="body_timeout",
            ) from None
        finally:
            self._requests_in_flight -= 1
            self._bytes_in_flight -= body_size

    async def _handle_score(self, request: Request) -> Response:
        explain = request.get_query_parameter("explain")
        explain = "false" if explain is None else explain.lower()
        if explain not in ("true", "false", "1", "0"):
            raise HTTPError(
                400, "query parameter explain must be true or false", code="invalid_query"
            )
        return Response(orjson.dumps(await self._score_request(request, explain in ("true", "1"))))

    async def _handle_invocations(self, request: Request) -> Response:
        """Respond exactly as MLflow's server does. Fields that its body lacks go in headers."""
        try:
            result = await self._score_request(request)
        except HTTPError as error:
            if error.status == 422:
                error.status = 400
            raise
        version = result.pop("model_version")
        predictions = result["predictions"]
        result["predictions"] = [
            {name: value for name, value in prediction.items() if name not in _NON_MLFLOW_FIELDS}
            for prediction in predictions
        ]
        first_prediction_id = predictions[0]["prediction_id"] if predictions else ""
        headers = (
            (b"x-model-version", str(version).encode()),
            (b"x-first-prediction-id", first_prediction_id.encode()),
        )
        return Response(orjson.dumps(result), headers=headers)

    async def _handle_health(self, request: Request) -> Response:
        champion = self._service.model_loader.loaded_models.champion
        error_message = self._service.error_message
        is_available = champion is not None and not self._service.log_writer.error_message
        status = "degraded" if error_message else "ok"
        body = {
            "status": status if is_available else "unavailable",
            "model_version": champion.version if champion else None,
            # The message may contain file paths, so only authorized clients receive it.
            "problem": error_message if self._access.is_authorized(request.headers) else None,
        }
        return Response(orjson.dumps(body), 200 if is_available else 503)

    async def _handle_version(self, request: Request) -> Response:
        mlflow_version = self._service.model_loader.loaded_models.mlflow_version
        return Response(mlflow_version.encode(), content_type="text/plain")

    async def _handle_metrics(self, request: Request) -> Response:
        exposition = self._service.metrics.render_exposition()
        return Response(exposition, content_type=metrics.CONTENT_TYPE)

    async def _handle_openapi(self, request: Request) -> Response:
        return Response(orjson.dumps(self._build_openapi_spec()))

    async def _handle_docs(self, request: Request) -> Response:
        # Only this route needs Jinja.
        from oddmill.serving.docs_page import render_docs_page

        page = render_docs_page(self._build_openapi_spec())
        return Response(page.encode(), content_type="text/html; charset=utf-8")

    def _build_openapi_spec(self) -> dict[str, Any]:
        champion = self._service.model_loader.loaded_models.champion
        return build_openapi_spec(champion, self._access.requires_token)


async def _handle_routing_error(error: HTTPException, request: Request) -> Response:
    if error.status_code == 404:
        raise HTTPError(404, "unknown path; see /docs", code="unknown_path")
    methods = (error.headers or {})["Allow"]
    response = _make_error_response(
        HTTPError(405, f"this path accepts only {methods}", code="method_not_allowed")
    )
    return response._replace(headers=((b"allow", methods.encode()),))


def _make_error_response(error: HTTPError) -> Response:
    headers = _ERROR_HEADERS_BY_STATUS.get(error.status, ())
    return Response(orjson.dumps(error.body), error.status, headers=headers)


def _make_body_size_error() -> HTTPError:
    return HTTPError(
        413, f"the body exceeds the limit of {http.MAX_BODY_BYTES >> 20} MB", code="limit_exceeded"
    )


def _make_overload_error() -> HTTPError:
    return HTTPError(503, "the server is overloaded; retry later", code="overloaded")
