"""Copies rows from SQLite to a PostgreSQL database with the same tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from oddmill.errors import StateError
from oddmill.integrations.postgres import PostgresDatabase

type Row = dict[str, Any]


@contextmanager
def open_copy_connections(
    file: Path, database: PostgresDatabase
) -> Iterator[tuple[sa.Connection, sa.Connection]]:
    """Yield a connection to the SQLite `file`, and one to `database` in a transaction."""
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(file)), poolclass=sa.NullPool)
    with database.connect(pooled=False) as target:
        target.exec_driver_sql("BEGIN")
        try:
            source = engine.connect()
        except sa.exc.DBAPIError as error:
            raise StateError(
                f"{file} cannot be used: {error.orig}", code="database_unreadable"
            ) from error
        with source:
            yield source, target
        target.exec_driver_sql("COMMIT")


def copy_rows(
    source: sa.Connection,
    target: sa.Connection,
    query: sa.Select,
    table: sa.Table,
    edit: Callable[[Row], Row] = dict,
) -> None:
    """Insert the rows of `query` on `source` into `table` on `target`, after applying `edit`.

    Existing rows are skipped, so an interrupted copy can be repeated.
    """
    for rows in source.execute(query).mappings().partitions(1_000):
        target.execute(insert(table).on_conflict_do_nothing(), [edit(dict(row)) for row in rows])
