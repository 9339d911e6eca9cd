"""PostgreSQL connections, and advisory locks that apply across hosts."""

import getpass
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import sqlalchemy as sa

from oddmill.errors import ServiceError, StateError
from oddmill.io.files import hash_bytes
from oddmill.io.urls import resolve_url

# These detect an unreachable peer in about a minute. The system's defaults take hours.
_CLIENT_OPTIONS = {
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "tcp_user_timeout": "60000",
}
_SERVER_OPTIONS = {
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "3",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_session_timeout": "0",
}
_HOLDER_QUERY = sa.text(
    "SELECT coalesce(application_name, '') FROM pg_locks JOIN pg_stat_activity USING (pid)"
    " WHERE locktype = 'advisory' AND granted AND datname = current_database()"
    " AND (classid::bigint << 32) + objid::bigint = :key"
)


class PostgresDatabase:
    """The database at `address`. Error messages refer to it by `setting_name`."""

    def __init__(self, address: str, setting_name: str) -> None:
        self.setting_name = setting_name
        self.configured_url = resolve_url(address, setting_name).set(drivername="postgresql")
        self.url = self.configured_url.set(
            drivername="postgresql+psycopg", query=_CLIENT_OPTIONS | dict(self.configured_url.query)
        )

    def __str__(self) -> str:
        return self.configured_url.set(query={}).render_as_string()

    @contextmanager
    def connect(self, pooled: bool = True) -> Iterator[sa.Connection]:
        """Yield an autocommit connection. Raises `ServiceError` on a database error."""
        with self.translate_errors(), _get_engine(self.url, pooled).connect() as connection:
            yield connection

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert driver errors into a `ServiceError` that contains no password."""
        try:
            yield
        except sa.exc.DBAPIError as error:
            reason = (str(error.orig).strip() or "unknown error").splitlines()[0]
            raise ServiceError(
                f"{self.setting_name} ({self}) cannot be used: {reason}", code="service_unavailable"
            ) from None


@cache
def _get_engine(url: sa.URL, pooled: bool) -> sa.Engine:
    application_name = f"process {os.getpid()} of {getpass.getuser()}@{socket.gethostname()}"
    return sa.create_engine(
        url,
        isolation_level="AUTOCOMMIT",
        poolclass=sa.QueuePool if pooled else sa.NullPool,
        pool_pre_ping=pooled,
        connect_args={"application_name": application_name},
    )


class AdvisoryLock:
    """A lock on a dedicated connection, so the server releases it if the holder exits."""

    def __init__(self, database: PostgresDatabase, name: str) -> None:
        self._database = database
        self._key = {"key": int(hash_bytes(name.encode())[:15], 16)}
        self._connection: sa.Connection | None = None

    def get_holder(self) -> str | None:
        """Return the application name of the session that holds the lock, if any."""
        with self._database.connect() as connection:
            return connection.scalar(_HOLDER_QUERY, self._key)

    @contextmanager
    def acquire(self, report_wait: Callable[[str | None], None]) -> Iterator[None]:
        """Block until the lock is held. On contention, call `report_wait` with its holder."""
        with self._database.translate_errors():
            connection = _get_engine(self._database.url, False).connect()
        try:
            with self._database.translate_errors():
                settings = ", ".join(
                    f"set_config('{k}', '{v}', false)" for k, v in _SERVER_OPTIONS.items()
                )
                connection.exec_driver_sql(f"SELECT {settings}")
                if not connection.scalar(sa.text("SELECT pg_try_advisory_lock(:key)"), self._key):
                    report_wait(self.get_holder())
                    connection.execute(sa.text("SELECT pg_advisory_lock(:key)"), self._key)
            self._connection = connection
            yield
        finally:
            self._connection = None
            # The server would release it only some time after the connection has closed.
            with suppress(sa.exc.SQLAlchemyError):
                connection.exec_driver_sql("SELECT pg_advisory_unlock_all()")
            connection.invalidate()

    def check_still_held(self) -> None:
        """Raise `StateError` if the connection was lost: another host may hold the lock now."""
        try:
            if self._connection:
                self._connection.exec_driver_sql("SELECT 1")
        except sa.exc.SQLAlchemyError:
            raise StateError(
                f"the connection to {self._database.setting_name} ({self._database}) was lost, and"
                " the project lock was released; no further change was made, so try again",
                code="lock_lost",
            ) from None
