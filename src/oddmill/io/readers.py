"""Reads a table from a file, in the format that its extension implies."""

import csv
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import python_calamine

from oddmill.errors import DataError
from oddmill.io.delimited import read_delimited
from oddmill.io.dialect import DetectedDialect
from oddmill.io.formats import COMPRESSION_BY_SUFFIX, FORMAT_BY_SUFFIX, detect_table_format
from oddmill.io.header import drop_totals_row
from oddmill.io.json_records import read_json_records
from oddmill.io.parse_options import ParseOptions
from oddmill.io.table import CHUNK_BYTES, Table
from oddmill.io.text import iter_utf8_blocks
from oddmill.io.workbook import read_workbook

_READ_ERRORS = (
    OSError,
    EOFError,
    csv.Error,
    lzma.LZMAError,
    pa.ArrowException,
    python_calamine.CalamineError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_chunks(
    path: Path,
    name: str,
    options: ParseOptions,
    expected: Sequence[str] = (),
    chunk_bytes: int = CHUNK_BYTES,
) -> Iterator[Table]:
    """Return the table in `path` as at least one chunk, each of about `chunk_bytes`.

    `name` identifies the table in messages, and the `expected` column names help to find its
    header.

    Raises:
        DataError: The format is unsupported or, during iteration, the file is unreadable.
    """
    table_format = detect_table_format(path)
    compression = COMPRESSION_BY_SUFFIX.get(path.suffix.lower())
    if table_format is None:
        raise DataError(
            f"{name}: unknown file extension; use one of {', '.join(FORMAT_BY_SUFFIX)}",
            code="unsupported_format",
        )

    def open_file() -> IO[bytes]:
        if compression == "zip" and len(zipfile.ZipFile(path).namelist()) != 1:
            raise DataError("a zip file must contain exactly one table", code="unsupported_format")
        return fsspec.filesystem("file").open(str(path), compression=compression)

    return attach_dialect(
        partial(_iter_chunks, open_file, table_format, name, options, expected, chunk_bytes),
        options,
    )


def read_table_file(
    path: Path, name: str, options: ParseOptions, expected: Sequence[str] = ()
) -> Table:
    """As `read_chunks`, but return the whole table. Use it for small tables only."""
    return Table.concatenate(read_chunks(path, name, options, expected))


def read_table_bytes(
    content: bytes,
    table_format: str,
    name: str,
    options: ParseOptions,
    expected: Sequence[str] = (),
) -> Table:
    """As `read_table_file`, for `content` in a `table_format` of `FORMAT_BY_SUFFIX`."""
    open_file = partial(io.BytesIO, content)
    return Table.concatenate(
        _iter_chunks(open_file, table_format, name, options, expected, CHUNK_BYTES)
    )


def attach_dialect(
    read_tables: Callable[[], Iterator[Table]], options: ParseOptions
) -> Iterator[Table]:
    """Return the chunks of `read_tables`, with one shared `DetectedDialect`."""
    dialect = DetectedDialect(lambda: (chunk.frame for chunk in read_tables()), options.missing)
    return (replace(chunk, dialect=dialect) for chunk in read_tables())


def _iter_chunks(
    open_file: Callable[[], IO[bytes]],
    table_format: str,
    name: str,
    options: ParseOptions,
    expected: Sequence[str],
    chunk_bytes: int,
) -> Iterator[Table]:
    def read_blocks() -> Iterator[bytes]:
        with open_file() as file:
            yield from iter_utf8_blocks(file, options.encoding, chunk_bytes)

    try:
        with open_file() as file:
            if not file.read(1):
                raise DataError("the file is empty", code="empty_source")
            file.seek(0)
            if table_format == "parquet":
                yield from (Table(name, frame) for frame in _read_parquet(file, chunk_bytes))
            elif table_format == "xlsx":
                sheet = Table(name, read_workbook(file, options.sheet, expected))
                yield from drop_totals_row(lambda: iter([sheet]))
            elif table_format == "json":
                yield from read_json_records(name, read_blocks, expected)
            else:
                yield from drop_totals_row(lambda: read_delimited(name, read_blocks(), expected))
    except DataError as error:
        raise DataError(f"{name}: {error}", code=error.code) from error
    except _READ_ERRORS as error:
        raise DataError(
            f"{name}: cannot be read as {table_format}: {error}", code="unreadable_file"
        ) from error


def read_parquet_size(content: bytes) -> tuple[int, int, int]:
    """Return the rows, columns and uncompressed bytes that the footer of `content` declares.

    Raises:
        DataError: `content` is not a Parquet file.
    """
    try:
        metadata = pyarrow.parquet.read_metadata(pa.BufferReader(content))
    except _READ_ERRORS as error:
        raise DataError(f"cannot be read as parquet: {error}", code="unreadable_file") from error
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    # Each element of a list cell counts as a row.
    row_count = sum(
        max(group.column(column).num_values for column in range(group.num_columns))
        for group in groups
        if group.num_columns
    )
    return row_count, metadata.num_columns, sum(group.total_byte_size for group in groups)


def _read_parquet(file: IO[bytes], chunk_bytes: int) -> Iterator[pd.DataFrame]:
    # With a buffer, not even a row group is read whole.
    source = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    names = source.schema_arrow.names
    column_indices = [i for i, name in enumerate(names) if not name.startswith("__index_level_")]
    max_rows = max(chunk_bytes // (8 * len(column_indices) or 1), 1)
    row_offset = 0
    batches = source.iter_batches(max_rows, use_threads=False)
    for batch in batches if source.metadata.num_rows else [source.schema_arrow.empty_table()]:
        # A null must not change a column's type: as floats, long ids would lose their last digits.
        frame = batch.select(column_indices).to_pandas(
            ignore_metadata=True,
            integer_object_nulls=True,
            types_mapper={pa.bool_(): pd.BooleanDtype()}.get,
        )
        yield frame.set_axis(pd.RangeIndex(row_offset + 1, row_offset + len(frame) + 1))
        row_offset += len(frame)
