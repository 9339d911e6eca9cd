"""Opens the SQLite files in `predictions/`."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from oddmill.errors import StateError

DATABASE_FORMAT_VERSION = 1


@contextmanager
def open_database(path: Path, create_tables_sql: str | None = None) -> Iterator[sqlite3.Connection]:
    """Connect to the database at `path`. A writer passes `create_tables_sql` for a new file.

    Raises:
        StateError: The file has a newer format, or SQLite reports an error within the block.
    """
    try:
        with closing(sqlite3.connect(path, timeout=30)) as database:
            format_version = _get_format_version(database)
            if format_version > DATABASE_FORMAT_VERSION:
                raise StateError(
                    f"{path} has format {format_version}; it needs a newer oddmill",
                    code="unsupported_format",
                )
            if create_tables_sql and not format_version:
                database.execute("PRAGMA page_size = 16384")
                # With a write-ahead log, a long read never blocks the server's writes.
                database.execute("PRAGMA journal_mode = WAL")
                database.executescript(
                    f"BEGIN IMMEDIATE; {create_tables_sql}"
                    f" PRAGMA user_version = {DATABASE_FORMAT_VERSION}; COMMIT;"
                )
            yield database
    except sqlite3.Error as error:
        raise StateError(f"{path} cannot be used: {error}", code="database_error") from error


def query_database(path: Path, query: str, *parameters: object) -> Iterator[Any]:
    """Yield the rows of `query`, or none if `path` does not exist or has no tables yet."""
    if path.exists():
        with open_database(path) as database:
            if _get_format_version(database):
                yield from database.execute(query, parameters)


def _get_format_version(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]
