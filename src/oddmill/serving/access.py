"""Access control for the scoring server and the console: listen address, Host header and token."""

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Mapping
from typing import NamedTuple

from oddmill.errors import SettingsError, StateError

_MIN_TOKEN_LENGTH = 16
_LOCAL_HOST_PATTERN = re.compile(rb"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class ListenAddress(NamedTuple):
    """The address on which a server listens, and the token that it requires, if any."""

    ip_address: str
    port: int
    token: str | None

    @property
    def host(self) -> str:
        """The IP address as it is written in a URL."""
        return f"[{self.ip_address}]" if ":" in self.ip_address else self.ip_address

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"


class AccessPolicy:
    """Checks the headers of a request, given as ASGI does: bytes, with lower-case names."""

    def __init__(self, address: ListenAddress) -> None:
        self._authorization = _format_authorization(address.token) if address.token else None

    @property
    def requires_token(self) -> bool:
        return self._authorization is not None

    def is_host_allowed(self, headers: Mapping[bytes, bytes]) -> bool:
        """Return whether a token is required, or else the Host header names this machine.

        Without this check, any web page could reach a loopback server by DNS rebinding. A request
        without the header, such as an HTTP/1.0 health check, does not come from a browser.
        """
        if self._authorization is not None:
            return True
        return _LOCAL_HOST_PATTERN.fullmatch(headers.get(b"host", b"localhost")) is not None

    def is_authorized(self, headers: Mapping[bytes, bytes]) -> bool:
        """Return whether no token is required, or else the request has it as a bearer token."""
        if self._authorization is None:
            return True
        return hmac.compare_digest(headers.get(b"authorization", b""), self._authorization)

    def matches_token(self, token: str) -> bool:
        """Return whether a token is required and equals `token`, compared in constant time."""
        return self.requires_token and self.is_authorized(
            {b"authorization": _format_authorization(token)}
        )


def _format_authorization(token: str) -> bytes:
    return f"Bearer {token}".encode()


def validate_listen_address(host: str, port: int, token_variable: str) -> ListenAddress:
    """Return the address, with the token from the environment variable `token_variable`.

    Raises:
        SettingsError: `host` is not an IP address, the token is too short, or there is no token
            and `host` is not a loopback address.
        StateError: The address cannot be bound.
    """
    token = os.environ.get(token_variable, "")
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise SettingsError(
            f"--host must be an IP address, got {host!r}", code="invalid_host"
        ) from None
    if (token or not address.is_loopback) and len(token) < _MIN_TOKEN_LENGTH:
        raise SettingsError(
            f"listening on {host} requires a token of at least {_MIN_TOKEN_LENGTH} characters in"
            f" {token_variable}",
            code="token_required",
        )
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        # granian sets SO_REUSEPORT, so it would split the requests with a server on the same port.
        socket.create_server((str(address), port), family=family).close()
    except OSError as error:
        raise StateError(
            f"cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}",
            code="port_unavailable",
        ) from None
    return ListenAddress(str(address), port, token or None)
