"""The context of one console request: parameter parsing, page rendering and redirects."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from oddmill.console.state import Console
from oddmill.console.templating import TEMPLATES
from oddmill.errors import OddmillError, SettingsError
from oddmill.project.context import Project
from oddmill.registry.ledger.formatting import format_entry
from oddmill.registry.versions import VersionRegistry

_MAX_REASON_LENGTH = 1_000


@dataclass
class RequestContext:
    """`parameters` holds the form fields of a POST, or else the query parameters."""

    console: Console
    request: Request
    parameters: dict[str, str]

    @cached_property
    def versions(self) -> VersionRegistry:
        return self.console.open_registry()

    @property
    def project(self) -> Project:
        return self.versions.project

    def get_text(self, name: str) -> str:
        """Return the path, form or query parameter `name`, stripped. It is empty if absent."""
        return (self.request.path_params.get(name) or self.parameters.get(name, "")).strip()

    def get_integer(self, name: str) -> int | None:
        """Return the parameter `name`, or None. Raises HTTPException if it is malformed."""
        text = self.get_text(name)
        if text and not re.fullmatch(r"[0-9]{1,15}", text):
            raise HTTPException(400, f"{name} must be a non-negative integer, got {text!r}")
        return int(text) if text else None

    def get_choice(self, name: str, choices: tuple[str, ...]) -> Any:
        """Return the parameter `name`. Raises HTTPException unless it is one of `choices`."""
        text = self.get_text(name)
        if text not in choices:
            raise HTTPException(400, f"{name} must be one of {', '.join(choices)}")
        return text

    def get_reason(self) -> str:
        """Return the reason for the ledger. Raises SettingsError if it is empty or too long."""
        reason = " ".join(self.get_text("reason").split())
        if not 0 < len(reason) <= _MAX_REASON_LENGTH:
            raise SettingsError(
                f"a reason of 1 to {_MAX_REASON_LENGTH:,} characters is required",
                code="invalid_reason",
            )
        return reason

    def get_confirmation(self) -> str | None:
        """Return the summary of the ledger entry whose sequence number is the parameter `done`.

        The text comes from the ledger, so that a crafted URL cannot forge a confirmation.
        """
        seq = self.get_integer("done")
        ledger = self.versions.ledger
        if not seq or seq > ledger.read_database_head().seq:
            return None
        return format_entry(ledger.get_entry(seq).body)

    def render_page(
        self,
        template_name: str,
        status: int = 200,
        /,
        *,
        error: OddmillError | str | None = None,
        **variables: Any,
    ) -> Response:
        """Render a template with `variables`, below an alert for `error` if there is one."""
        defaults = {
            "console": self.console,
            "path": self.request.scope["path"],
            "parameters": self.parameters,
            "max_reason_length": _MAX_REASON_LENGTH,
            "error": error and str(error),
            "error_code": error.code if isinstance(error, OddmillError) else None,
            "confirmation": None,
            "refresh_seconds": None,
        }
        html = TEMPLATES.get_template(f"{template_name}.html").render(defaults | variables)
        return HTMLResponse(html, status)


def render_error_page(
    console: Console, request: Request, message: str, status: int, code: str | None = None
) -> Response:
    """Return a page with only `message`. The reason `code` becomes a `data-code` attribute."""
    context = RequestContext(console, request, {})
    return context.render_page("error", status, message=message, status=status, error_code=code)


def make_redirect(path: str, **query: object) -> Response:
    """Return a 303 redirect to `path`, with the items of `query` that are truthy."""
    query_string = urlencode({name: value for name, value in query.items() if value})
    return RedirectResponse(f"{path}?{query_string}" if query_string else path, 303)


def sanitize_local_path(text: str) -> str:
    """Return `text` if it is a same-origin path, or else "/", to prevent open redirects."""
    return text if re.fullmatch(r"/(?![/\\])[!-~]*", text) else "/"
