"""Reads JSON Lines, or one array of records. Nested objects become dotted column names."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from oddmill.errors import DataError
from oddmill.io.columns import find_column_indices
from oddmill.io.table import Table
from oddmill.io.text import align_blocks_to_rows

MAX_ARRAY_BYTES = 1 << 30


def read_json_records(
    name: str, read_blocks: Callable[[], Iterator[bytes]], expected: Sequence[str]
) -> Iterator[Table]:
    """Yield the table `name` in chunks, from the blocks of UTF-8 that `read_blocks` yields.

    A key that a record lacks is a missing value, so each chunk has the keys of all earlier ones. If
    the first chunk lacks an `expected` key, the whole file is scanned for keys.

    Raises:
        DataError: The file is empty, is not JSON records or exceeds a limit.
    """
    chunks = _iter_record_chunks(read_blocks())
    first_chunk = next(chunks, {})
    second_chunk = next(chunks, None)
    keys = _collect_keys([first_chunk])
    if first_chunk and not any(isinstance(record, dict) for record in first_chunk.values()):
        raise DataError(
            "the file must contain one JSON object per line, or one array of objects",
            code="invalid_json",
        )
    if second_chunk and len(find_column_indices(tuple(expected), tuple(keys))) < len(expected):
        keys = _collect_keys(_iter_record_chunks(read_blocks()))
    for records in itertools.chain([first_chunk], [second_chunk] if second_chunk else [], chunks):
        malformed = {
            row_number: f"is not a JSON object: {str(record)[:200]!r}"
            for row_number, record in records.items()
            if not isinstance(record, dict)
        }
        keys |= _collect_keys([records])
        rows: list[Any] = [
            {} if row_number in malformed else record for row_number, record in records.items()
        ]
        yield Table(name, pd.DataFrame(rows, list(records), list(keys), object), malformed)


def flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` with nested objects replaced by keys of the form `outer.inner`."""
    if dict not in set(map(type, record.values())):
        return record
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= {
                f"{key}.{inner_key}": cell for inner_key, cell in flatten_record(value).items()
            }
        else:
            flat[key] = value
    return flat


def _collect_keys(chunks: Iterable[dict[int, Any]]) -> dict[str, None]:
    records = (r for chunk in chunks for r in chunk.values() if isinstance(r, dict))
    return dict.fromkeys(itertools.chain.from_iterable(records))


def _iter_record_chunks(blocks: Iterator[bytes]) -> Iterator[dict[int, Any]]:
    """Yield non-empty chunks, each of which maps row numbers to records."""
    head = b""
    while not head.strip():
        if (block := next(blocks, None)) is None:
            raise DataError("the file is empty", code="empty_source")
        head += block
    if head.lstrip().startswith(b"["):
        if records := _parse_array(itertools.chain([head], blocks)):
            yield records
        return
    line_offset = 0
    for block in align_blocks_to_rows(itertools.chain([head], blocks)):
        lines = block.splitlines()
        if records := {
            row_number: _parse_line(line)
            for row_number, line in enumerate(lines, line_offset + 1)
            if line.strip()
        }:
            yield records
        line_offset += len(lines)


def _parse_line(line: bytes) -> Any:
    try:
        return _flatten_if_object(json.loads(line.decode()))
    except ValueError, RecursionError:
        return line.strip().decode()


def _parse_array(blocks: Iterable[bytes]) -> dict[int, Any]:
    content = bytearray()
    for block in blocks:
        content += block
        if len(content) > MAX_ARRAY_BYTES:
            raise DataError(
                "the JSON array exceeds 1 GB; write one object per line instead",
                code="limit_exceeded",
            )
    try:
        return dict(enumerate(map(_flatten_if_object, json.loads(content)), 1))
    except (ValueError, RecursionError) as error:
        raise DataError(f"invalid JSON: {error}", code="invalid_json") from error


def _flatten_if_object(record: Any) -> Any:
    return flatten_record(record) if isinstance(record, dict) else record
