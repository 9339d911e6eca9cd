"""Locates the table in a sheet or text file: its header, and the rows that are not data."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import pandas as pd

from oddmill.errors import DataError
from oddmill.io.columns import normalize_column_name
from oddmill.io.table import Table

HEADER_SEARCH_ROWS = 200

_NUMBER_OR_DATE = re.compile(r"[-+(]?[\d.,][\d.,:/\sTZ+)-]*([eE][-+]?\d+)?")
_TOTALS_LABEL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)


def find_header(rows: Sequence[Sequence[str]], expected: Sequence[str]) -> int:
    """Return the index of the header among a file's first `rows`.

    Titles and export notes may precede it. A row with most of the `expected` names is preferred.

    Raises:
        DataError: The data starts without a header.
    """
    nonempty_cells = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    expected_names = {normalize_column_name(name) for name in expected}
    match_counts = [
        len(expected_names & {normalize_column_name(cell) for cell in cells})
        for cells in nonempty_cells
    ]
    if 2 * max(match_counts) > len(expected_names):
        return match_counts.index(max(match_counts))

    width = max(
        len(cells) for cells in nonempty_cells[len(nonempty_cells) // 2 :] or nonempty_cells
    )
    best_index = None
    best_cell_count = 0
    for row_index, cells in enumerate(nonempty_cells):
        values = [cell for cell in cells if _NUMBER_OR_DATE.fullmatch(cell)]
        if not values and len(cells) > best_cell_count:
            best_index = row_index
            best_cell_count = len(cells)
        elif values and len(cells) >= width:
            return (
                best_index
                if best_index is not None and 2 * best_cell_count > width
                else _check_numeric_header(cells, row_index)
            )
        if (
            best_index is not None
            and best_cell_count >= max(width, len(rows[best_index]) - 1)
            and best_cell_count > 1
        ):
            break
    return best_index or 0


def _check_numeric_header(cells: Sequence[str], row_index: int) -> int:
    """Return `row_index` if the numbers in `cells` can be names, such as ascending years."""
    integers = [int(cell) for cell in cells if cell.isdecimal()]
    value_count = sum(bool(_NUMBER_OR_DATE.fullmatch(cell)) for cell in cells)
    steps = {current - previous for previous, current in pairwise(integers)}
    is_progression = integers == [0] or (len(steps) == 1 and min(steps) > 0 and len(integers) > 2)
    if (is_progression or integers == [0, 1]) and len(integers) == value_count:
        return row_index
    if len(integers) == value_count and 4 * value_count <= len(cells):
        return row_index
    raise DataError(
        f"row {row_index + 1} contains values ({', '.join(cells[:3])}) instead of column names; "
        "add a header row",
        code="missing_header",
    )


def resolve_column_names(
    header: Sequence[str], data_rows: Sequence[Sequence[str]], expected: Sequence[str]
) -> dict[int, str]:
    """Return the column names by index.

    An unnamed column is called `unnamed_N`, and is omitted if it is empty in `data_rows` and not
    `expected`.
    """
    names = {}
    for index, cell in enumerate(header):
        name = cell.strip() or f"unnamed_{index + 1}"
        cells = (row[index].strip() for row in data_rows if index < len(row))
        if cell.strip() or name in expected or any(cells):
            names[index] = name
    return names


def extract_table_body(
    frame: pd.DataFrame, names: dict[int, str], malformed_rows: Sequence[int] = ()
) -> pd.DataFrame:
    """Return the columns `names` of `frame`, without empty rows other than `malformed_rows`."""
    frame = frame.iloc[:, list(names)].set_axis(list(names.values()), axis=1)
    empty_rows = frame.index
    for _, column in frame.items():
        column = column if len(empty_rows) == len(frame) else column.loc[empty_rows]
        empty_rows = empty_rows[
            (column.isna() | (column.astype("str").str.strip() == "")).to_numpy()
        ]
        if empty_rows.empty:
            return frame
    return frame.drop(empty_rows.difference(list(malformed_rows)))


def drop_totals_row(read_chunks: Callable[[], Iterator[Table]]) -> Iterator[Table]:
    """Yield the chunks of `read_chunks`, without a final row of totals."""
    chunks = read_chunks()
    last_chunk = next(chunks)
    yielded_row_count = 0
    for chunk in chunks:
        if len(chunk.frame):
            if len(last_chunk.frame):
                yield last_chunk
            yielded_row_count += len(last_chunk.frame)
            last_chunk = chunk
    cells = last_chunk.frame.iloc[-1] if yielded_row_count + len(last_chunk.frame) >= 3 else []
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and _TOTALS_LABEL.fullmatch(cell.strip()):
            # If other rows contain the same text, it is a value.
            all_chunks = read_chunks() if yielded_row_count else [last_chunk]
            if sum((chunk.frame.iloc[:, index] == cell).sum() for chunk in all_chunks) == 1:
                last_chunk = replace(last_chunk, frame=last_chunk.frame.iloc[:-1])
            break
    yield last_chunk
