"""Reads CSV and other delimited text. Cells stay strings, so that no value is altered."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from oddmill.errors import DataError
from oddmill.io.columns import MAX_COLUMNS
from oddmill.io.header import (
    HEADER_SEARCH_ROWS,
    extract_table_body,
    find_header,
    resolve_column_names,
)
from oddmill.io.table import Table
from oddmill.io.text import MAX_ROW_BYTES, align_blocks_to_rows

_HEAD_BYTES = 2 << 20
_SEPARATORS = ("\t", ";", ",", "|")
_SEPARATOR_DECLARATION = re.compile(r'"?sep=([\t -~])"?\s*?[\r\n]', re.IGNORECASE)
# A quote opens only at the start of a cell, and one that spans lines must close at a cell's end.
_BALANCED_QUOTES = (
    r'(?:[^"]++|(?<=[^{0}\r\n])"|"(?:[^"\r\n]++|"")*+"|"(?:[^"]++|"")*+" *+(?![^{0}\r\n]))*+'
)


def read_delimited(name: str, blocks: Iterator[bytes], expected: Sequence[str]) -> Iterator[Table]:
    """Yield the table `name` in chunks, from `blocks` of UTF-8.

    The separator and the header are detected in the first rows, with the help of the `expected`
    column names.

    Raises:
        DataError: The file is empty, lacks a header, has an unclosed quote or exceeds a limit.
    """
    head_blocks: list[bytes] = []
    for block in blocks:
        head_blocks.append(block)
        if len(head_blocks) * len(block) >= _HEAD_BYTES:
            break
    separator, head_rows = _detect_separator(
        b"".join(head_blocks)[:_HEAD_BYTES].decode(errors="ignore")
    )
    header_index = find_header(head_rows, expected)
    header = head_rows[header_index]
    data_rows = head_rows[header_index + 1 :]
    widths = [len(row) for row in data_rows if any(cell.strip() for cell in row)]
    named_width = max(i for i, cell in enumerate(header) if cell.strip()) + 1
    width = statistics.mode(
        [row_width for row_width in widths if row_width >= named_width] or [len(header)]
    )
    if width > MAX_COLUMNS:
        raise DataError(
            f"the table has {width:,} columns; the limit is {MAX_COLUMNS:,}", code="limit_exceeded"
        )
    if any(cell.strip() for row in data_rows if len(row) == width for cell in row[named_width:]):
        width = len(header)
    names = resolve_column_names((header + [""] * width)[:width], data_rows, expected)

    balanced_quotes = re.compile(_BALANCED_QUOTES.format(re.escape(separator)).encode())
    row_offset = 0
    for block in align_blocks_to_rows(itertools.chain(head_blocks, blocks), balanced_quotes):
        cells, ragged_rows = _parse_block(block, separator, width, row_offset)
        row_offset += len(cells) + len(ragged_rows)
        repaired_rows: dict[int, list[str]] = {}
        malformed: dict[int, str] = {}
        for row_number, line in ragged_rows.items():
            row: list[str] = next(_iter_records(line, separator), [])
            if row_number <= header_index + 1 or not line.strip(separator + " \t`"):
                continue
            if len(row) >= named_width and not any(cell.strip() for cell in row[named_width:]):
                repaired_rows[row_number] = (row + [""] * width)[:width]
            else:
                repaired_rows[row_number] = [""] * width
                malformed[row_number] = (
                    f"has {len(row)} cells where {width} are expected: {line[:200]!r}"
                )
        if repaired_rows:
            repaired_frame = pd.DataFrame(
                list(repaired_rows.values()), list(repaired_rows), cells.columns, "str"
            )
            cells = pd.concat([cells, repaired_frame]).sort_index()
        body = extract_table_body(cells.loc[header_index + 2 :], names, list(malformed))
        yield Table(name, body, malformed, separator)


def _parse_block(
    block: bytes, separator: str, width: int, row_offset: int
) -> tuple[pd.DataFrame, dict[int, str]]:
    """Return the rows of `width` cells and the text of the others, numbered after `row_offset`."""
    ragged_rows: dict[int, str] = {}

    def record_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        ragged_rows[row_offset + row.number] = row.text
        return "skip"

    column_names = [str(i) for i in range(width)]
    cells = pyarrow.csv.read_csv(
        pa.BufferReader(block),
        # Rows are numbered only when one thread reads.
        pyarrow.csv.ReadOptions(
            column_names=column_names, use_threads=False, block_size=len(block) + 1
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=b'"' in block,
            ignore_empty_lines=False,
            invalid_row_handler=record_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(column_names, pa.large_string()), check_utf8=False
        ),
    ).to_pandas(use_threads=False)
    row_numbers = np.arange(row_offset + 1, row_offset + len(cells) + len(ragged_rows) + 1)
    cells.index = np.delete(
        row_numbers, [row_number - row_offset - 1 for row_number in ragged_rows]
    )
    return cells, ragged_rows


def _iter_records(text: str, separator: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator)


def _detect_separator(text: str) -> tuple[str, list[list[str]]]:
    """Return the separator that gives most rows of `text` one width, and the rows split by it."""
    declaration = _SEPARATOR_DECLARATION.match(text)
    best: tuple[tuple[int, int], str, list[list[str]]] | None = None
    for separator in [declaration[1]] if declaration else _SEPARATORS:
        head_rows = list(itertools.islice(_iter_records(text, separator), HEADER_SEARCH_ROWS))
        if declaration:
            head_rows[0] = []
        widths = [len(row) for row in head_rows if any(cell.strip() for cell in row)]
        if not widths:
            continue
        width = max(statistics.multimode(widths))
        # In one column of decimal commas, every row splits except the header.
        has_text_header = any(
            len(row) > 1 and re.search(r"[^\d\s.,+-]", "".join(row)) for row in head_rows
        )
        has_numbered_header = head_rows[0][-2:] == [str(width - 2), str(width - 1)]
        rank = (
            widths.count(width) if width > 1 and (has_text_header or has_numbered_header) else 0,
            width == 1,
        )
        if best is None or rank > best[0]:
            best = (rank, separator, head_rows)
    if best is None:
        raise DataError("the file is empty", code="empty_source")
    return best[1], best[2]
