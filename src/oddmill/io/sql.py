"""Reads a table from a SQL query."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import sqlalchemy as sa

from oddmill.errors import DataError, SettingsError, SourceError
from oddmill.io.files import hash_json
from oddmill.io.formats import QUERY_TABLE_NAME
from oddmill.io.table import CHUNK_BYTES, Table
from oddmill.io.urls import resolve_url

_BYTES_PER_CELL = 16


def read_query(source: str, query: str, chunk_bytes: int = CHUNK_BYTES) -> Iterator[Table]:
    """Yield the result of `query` on the database URL `source`, in chunks of about `chunk_bytes`.

    A server-side cursor is used if the driver has one.

    Raises:
        SettingsError: The URL is invalid, or its driver is not installed.
        SourceError: The database is missing, or reports an operational error.
        DataError: The query fails for another reason.
    """
    url = resolve_url(source)
    backend = url.get_backend_name()
    if backend == "sqlite" and not Path(url.database or "").is_file():
        raise SourceError(f"the database {url.database} does not exist", code="missing_source")
    try:
        engine = sa.create_engine(url, poolclass=sa.NullPool)
        # Nothing is committed, and the two databases that have a read-only mode are put in it.
        with engine.connect() as connection:
            connection.execution_options(no_parameters=True, postgresql_readonly=True)
            if backend == "sqlite":
                connection.exec_driver_sql("PRAGMA query_only = ON")
            result = connection.exec_driver_sql(query, execution_options={"stream_results": True})
            names = list(result.keys())
            row_offset = 0
            max_rows = max(chunk_bytes // (_BYTES_PER_CELL * len(names) or 1), 1)
            while (rows := result.fetchmany(max_rows)) or not row_offset:
                row_numbers = pd.RangeIndex(row_offset + 1, row_offset + len(rows) + 1)
                yield Table(
                    QUERY_TABLE_NAME, pd.DataFrame(map(tuple, rows), row_numbers, names, object)
                )
                row_offset += len(rows) or 1
    except ImportError as error:
        raise SettingsError(
            f"the driver for {url.drivername} is not installed: {error}", code="missing_dependency"
        ) from None
    except sa.exc.SQLAlchemyError as error:
        reason = str(getattr(error, "orig", None) or error).strip()
        if url.password:
            reason = reason.replace(url.password, "***")
        message = f"the query on {backend} failed: {reason}"
        if isinstance(error, sa.exc.OperationalError):
            raise SourceError(message, code="source_unavailable") from None
        raise DataError(message, code="query_failed") from None


def hash_query_result(chunks: Iterable[Table]) -> str:
    """Return a digest of the header and the rows of `chunks`, independent of the row order."""
    names: list[str] = []
    hash_sum = 0
    for chunk in chunks:
        rows = np.array(list(map(repr, chunk.frame.to_numpy().tolist())), object)
        names = list(chunk.frame.columns)
        hash_sum += int(pd.util.hash_array(rows, categorize=False).sum())
    return hash_json([names, hash_sum % 2**64])
