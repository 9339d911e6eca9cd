"""The console's access control: sign-in, CSRF protection, read-only mode and security headers."""

import hmac
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from oddmill.console.request_context import (
    RequestContext,
    make_redirect,
    render_error_page,
    sanitize_local_path,
)
from oddmill.console.state import Console
from oddmill.serving.access import AccessPolicy

TOKEN_VARIABLE = "ODDMILL_UI_TOKEN"

_READ_ONLY_POST_PATHS = ("/login", "/verify")
_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src 'self';"
        " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class AuthMiddleware:
    """The session cookie holds a per-process secret, so that browsers never store the token."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._policy = AccessPolicy(console.address)
        self._cookie_name = f"oddmill-{console.address.port}"
        self._session_secret = secrets.token_urlsafe()

    def wrap_app(self, app: ASGIApp) -> ASGIApp:
        """Return `app` with access checks on requests and security headers on responses."""

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_with_headers(message: Message) -> None:
                if message["type"] == "http.response.start":
                    headers = MutableHeaders(scope=message)
                    for name, value in _SECURITY_HEADERS.items():
                        headers.setdefault(name, value)
                    is_static = scope["path"].startswith("/static/")
                    headers["cache-control"] = "no-cache" if is_static else "no-store"
                await send(message)

            rejection = self._check_request(Request(scope))
            await (rejection or app)(scope, receive, send_with_headers)

        return handle_request

    def log_in(self, context: RequestContext) -> Response:
        """Set the session cookie if the form has the token, and redirect to its `next` path."""
        next_path = sanitize_local_path(context.get_text("next"))
        if not self._policy.matches_token(context.get_text("token")):
            return context.render_page("login", 401, next_path=next_path, error="Invalid token.")
        response = make_redirect(next_path)
        is_https = context.request.headers.get("origin", "").startswith("https:")
        response.set_cookie(self._cookie_name, self._session_secret, httponly=True, secure=is_https)
        return response

    def _check_request(self, request: Request) -> Response | None:
        """Return the response that rejects `request`, or None if it is allowed."""
        path = request.scope["path"]
        headers = dict(request.scope["headers"])
        is_mutating = request.method not in ("GET", "HEAD")
        if not self._policy.is_host_allowed(headers):
            message = f"The Host header must be localhost unless {TOKEN_VARIABLE} is set."
            return Response(message, 403, media_type="text/plain")
        if is_mutating and not _is_same_origin(request):
            message = "cross-origin requests cannot make changes; use the console's own forms"
            return render_error_page(self._console, request, message, 403, "cross_origin_request")
        is_public = path.startswith("/static/") or path == "/login"
        if not (is_public or self._policy.is_authorized(headers) or self._has_session(request)):
            next_path = "/" if is_mutating else f"{path}?{request.url.query}".removesuffix("?")
            context = RequestContext(self._console, request, {})
            return context.render_page("login", 401, next_path=next_path)
        if is_mutating and self._console.is_read_only and path not in _READ_ONLY_POST_PATHS:
            message = "this console is read-only"
            return render_error_page(self._console, request, message, 403, "read_only")
        return None

    def _has_session(self, request: Request) -> bool:
        cookie = request.cookies.get(self._cookie_name, "")
        return hmac.compare_digest(cookie.encode(), self._session_secret.encode())


def _is_same_origin(request: Request) -> bool:
    """Browsers set both headers, and pages cannot forge them. Another port is another origin."""
    headers = request.headers
    if "sec-fetch-site" in headers:
        return headers["sec-fetch-site"] == "same-origin"
    return headers.get("origin", "").partition("://")[2] == headers.get("host")
