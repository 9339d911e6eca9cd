"""The ledger's database: the project's SQLite file, or a PostgreSQL schema."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from oddmill.errors import StateError
from oddmill.io.files import hash_bytes
from oddmill.project.context import Project
from oddmill.registry.ledger import tables

if TYPE_CHECKING:
    from oddmill.integrations.postgres import PostgresDatabase


class LedgerDatabase(ABC):
    _schema: str | None = None
    _is_schema_current = False

    @staticmethod
    def from_project(project: Project) -> LedgerDatabase:
        if project.database:
            return _PostgresLedgerDatabase(project.database, project.settings.name)
        return _SqliteLedgerDatabase(project.paths.ledger_file)

    @contextmanager
    def begin_transaction(self, write: bool = False) -> Iterator[Any]:
        """Yield a connection, and commit on exit. A reader gets None if there is no ledger yet."""
        with self._open_transaction(write) as connection:
            if connection and not self._is_schema_current:
                revision = tables.get_schema_revision(connection, self._schema)
                if revision is None and not write:
                    yield None
                    return
                if revision != tables.SCHEMA_REVISION:
                    tables.upgrade_schema(connection, self._schema)
            yield connection
            if connection:
                connection.exec_driver_sql("COMMIT")
                self._is_schema_current = True

    def get_change_token(self) -> Any:
        """Return a value that is cheap to compute, and changes when the ledger does."""
        with self.begin_transaction() as connection:
            return connection and connection.scalar(sa.select(tables.head.c.content))

    @abstractmethod
    def _open_transaction(self, write: bool) -> AbstractContextManager[Any]:
        """Yield a connection after `BEGIN`, or None to a reader if there is no database."""


class _SqliteLedgerDatabase(LedgerDatabase):
    def __init__(self, file: Path) -> None:
        self._file = file
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(file)),
            poolclass=sa.NullPool,
            isolation_level="AUTOCOMMIT",
            connect_args={"timeout": 60},
        )

    def get_change_token(self) -> Any:
        stats = [path.stat() for path in (self._file, self._file.parent) if path.exists()]
        return [(stat.st_mtime_ns, stat.st_ino) for stat in stats]

    @contextmanager
    def _open_transaction(self, write: bool) -> Iterator[Any]:
        if not write and not self._file.exists():
            yield None
            return
        try:
            with self._engine.connect() as connection:
                # Old heads are overwritten, so that none can be recovered from free pages.
                connection.exec_driver_sql("PRAGMA secure_delete = ON")
                # Python's sqlite3 would not begin a transaction for a read or for DDL.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
        except sa.exc.DBAPIError as error:
            raise StateError(
                f"{self._file} cannot be used: {error.orig}", code="database_unreadable"
            ) from error


class _PostgresLedgerDatabase(LedgerDatabase):
    """Each project has its own schema, so that projects can share a database."""

    def __init__(self, database: PostgresDatabase, name: str) -> None:
        # PostgreSQL truncates identifiers at 63 bytes. The settings allow no quote in `name`.
        fits = len(name.encode()) <= 55
        self._schema = f"oddmill_{name if fits else hash_bytes(name.encode())[:32]}"
        self._database = database

    @contextmanager
    def _open_transaction(self, write: bool) -> Iterator[Any]:
        with self._database.connect() as connection:
            isolation_level = "" if write else "ISOLATION LEVEL REPEATABLE READ"
            connection.exec_driver_sql(
                f'BEGIN {isolation_level}; SET LOCAL search_path = "{self._schema}"'
            )
            yield connection
