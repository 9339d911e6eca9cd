"""Connects to a shared Prefect server instead of the embedded one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from oddmill.errors import OddmillError, ServiceError
from oddmill.project.context import Project

CLIENT_SETTINGS = {
    "SERVER_ANALYTICS_ENABLED": "false",
    "CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "LOGGING_EXTRA_LOGGERS": "oddmill",
    "LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
    "RESULTS_PERSIST_BY_DEFAULT": "false",
    # With the default of 5, each call to an unreachable server would block for a minute.
    "CLIENT_MAX_RETRIES": "3",
}


class RemoteServer:
    """Create it before importing Prefect, which reads its settings on import."""

    def __init__(self, project: Project, address: str) -> None:
        self.url = address if "/api" in urlsplit(address).path else f"{address}/api"
        self._project = project
        os.environ.setdefault("PREFECT_HOME", str(project.paths.state / "prefect"))
        settings = CLIENT_SETTINGS | {"API_URL": self.url}
        os.environ.update({f"PREFECT_{name}": value for name, value in settings.items()})

    def wait_until_ready(self) -> None:
        """Raise `ServiceError` unless the server responds and accepts the credentials."""
        from prefect import get_client

        # The health endpoint would not check the credentials.
        with translate_prefect_errors(self._project), get_client(sync_client=True) as client:
            client.read_flows(limit=1)


@contextmanager
def translate_prefect_errors(project: Project) -> Iterator[None]:
    """Convert Prefect's HTTP errors to `ServiceError`. An `OddmillError` cause takes priority."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OddmillError) or not project.services.prefect:
            raise
        import httpx

        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        for cause in causes:
            if isinstance(cause, OddmillError):
                raise cause from None
        http_error = next((cause for cause in causes if isinstance(cause, httpx.HTTPError)), None)
        if http_error is None:
            raise
        reason = (str(http_error) or type(http_error).__name__).splitlines()[0]
        code = "service_unavailable"
        response = http_error.response if isinstance(http_error, httpx.HTTPStatusError) else None
        if response is not None and response.status_code in (401, 403):
            hint = project.services.get_credentials_hint("prefect")
            reason = f"it rejected the credentials; {hint}"
            code = "access_denied"
        raise ServiceError(f"services.prefect cannot be used: {reason}", code=code) from None
