"""The project's embedded Prefect server, which runs for the duration of one command.

Prefect's temporary server stops before it has stored the last task records, and accepts any local
process. This one listens on loopback, requires a password, and exits if its parent is killed.
"""

import os
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from types import TracebackType
from typing import Self

import sqlalchemy as sa

from oddmill.errors import StateError
from oddmill.integrations.postgres import PostgresDatabase
from oddmill.io.files import write_bytes
from oddmill.project.context import Project
from oddmill_flows.remote import CLIENT_SETTINGS

_STARTUP_TIMEOUT_SECONDS = 180


def get_password_path(project: Project) -> Path:
    """Return the file that stores the `user:password` credentials of the Prefect UI."""
    return project.paths.state / "prefect/password"


class EmbeddedServer:
    """A context manager. Enter it before importing Prefect, which reads its settings on import.

    With `ui_port`, the server also runs the scheduler and the UI, and has a persistent password.
    """

    def __init__(self, project: Project, ui_port: int | None = None) -> None:
        address = project.services.prefect
        self.home = project.paths.state / "prefect"
        self.password_file = get_password_path(project)
        self._ui_port = ui_port
        self._database = PostgresDatabase(address, "services.prefect") if address else None
        self._migration_marker = self.home / "migrated"
        self._is_ready = False

    def __enter__(self) -> Self:
        self.home.mkdir(parents=True, exist_ok=True)
        if not self._migration_marker.exists():
            # The first start was interrupted, so the database contains no records.
            for path in self.home.glob("prefect.db*"):
                path.unlink()
        needs_migration = not self._is_database_migrated()
        try:
            listener = socket.create_server(("127.0.0.1", self._ui_port or 0))
        except OSError as error:
            raise StateError(
                f"cannot listen on port {self._ui_port}: {os.strerror(error.errno or 0)}",
                code="port_unavailable",
            ) from None
        with listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            # Settings for another Prefect server, such as Prefect Cloud, must not apply.
            for name in [name for name in os.environ if name.startswith("PREFECT_")]:
                del os.environ[name]
            os.environ.update(self._build_environment(needs_migration))
            with (self.home / "server.log").open("ab" if self._ui_port is None else "wb") as log:
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-m",
                        "oddmill_flows.server_process",
                        str(listener.fileno()),
                    ],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    cwd=self.home,
                    env=os.environ
                    | (_build_asyncpg_environment(self._database) if self._database else {}),
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
        return self

    def wait_until_ready(self) -> None:
        """Block until the server responds.

        Raises:
            StateError: The server exited, or did not respond within the startup timeout.
        """
        import httpx

        if not self._is_ready:
            try:
                # The socket is already listening, so the request blocks until the server starts.
                httpx.get(
                    f"{self.url}/health",
                    timeout=_STARTUP_TIMEOUT_SECONDS,
                    trust_env=False,
                    verify=False,
                ).raise_for_status()
            except httpx.HTTPError as error:
                raise StateError(
                    f"the Prefect server did not start; see {self.home / 'server.log'}",
                    code="server_start_failed",
                ) from error
            write_bytes(self._migration_marker, self._schema_key.encode())
            self._is_ready = True

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with suppress(BrokenPipeError):
            self._process.communicate(b"\n" if self._is_ready else b"")

    @property
    def _schema_key(self) -> str:
        return f"{version('prefect')} {self._database or ''}".strip()

    def _is_database_migrated(self) -> bool:
        marker = self._migration_marker
        is_marker_current = marker.exists() and marker.read_text() == self._schema_key
        if not self._database:
            return is_marker_current
        with self._database.connect() as connection:
            table_names = sa.inspect(connection).get_table_names()
        if "alembic_version" in table_names and "flow" not in table_names:
            raise StateError(
                f"services.prefect ({self._database}) is another program's database, such as"
                " MLflow's; Prefect needs a separate one",
                code="wrong_database",
            )
        return is_marker_current and "flow_run" in table_names

    def _build_environment(self, needs_migration: bool) -> dict[str, str]:
        password = f"oddmill:{secrets.token_urlsafe()}"
        has_ui = self._ui_port is not None
        if has_ui:
            self.password_file.touch(mode=0o600)
            password = self.password_file.read_text().strip() or password
            self.password_file.write_text(password + "\n")
        no_proxy = ",".join(
            filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")])
        )
        settings = {
            "HOME": str(self.home),
            "API_URL": self.url,
            "API_AUTH_STRING": password,
            "SERVER_API_AUTH_STRING": password,
            "SERVER_UI_ENABLED": str(has_ui),
            "SERVER_UI_API_URL": "/api",
            "SERVER_UI_STATIC_DIRECTORY": str(self.home / "ui"),
            "SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "SERVER_CORS_ALLOWED_ORIGINS": "",
            "SERVER_DATABASE_MIGRATE_ON_START": str(needs_migration),
            "SERVER_REGISTER_BLOCKS_ON_START": str(has_ui),
            "SERVER_SERVICES_TRIGGERS_ENABLED": str(has_ui),
            "LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO" if has_ui else "CRITICAL",
        }
        return {
            f"PREFECT_{name}": value for name, value in (CLIENT_SETTINGS | settings).items()
        } | {"no_proxy": no_proxy}


def _build_asyncpg_environment(database: PostgresDatabase) -> dict[str, str]:
    """Return the server's variables. Prefect's driver reads libpq options only from them."""
    url = database.configured_url.set(drivername="postgresql+asyncpg", query={})
    options = {
        f"PG{name.upper()}": str(value) for name, value in database.configured_url.query.items()
    }
    return options | {"PREFECT_SERVER_DATABASE_CONNECTION_URL": url.render_as_string(False)}
