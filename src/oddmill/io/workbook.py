"""Reads a table from a workbook, all at once, since a sheet has at most a million rows."""

from collections.abc import Sequence
from typing import IO, Any

import pandas as pd
import python_calamine

from oddmill.errors import DataError
from oddmill.io.columns import format_names
from oddmill.io.header import (
    HEADER_SEARCH_ROWS,
    extract_table_body,
    find_header,
    resolve_column_names,
)


def read_workbook(file: IO[bytes], sheet: str | None, expected: Sequence[str]) -> pd.DataFrame:
    """Return the table on `sheet` or, without such a sheet, on the only visible one with a table.

    The `expected` column names help to find the header.

    Raises:
        DataError: No sheet contains a table, or several do.
    """
    workbook = python_calamine.CalamineWorkbook.from_filelike(file)
    names = [
        metadata.name
        for metadata in workbook.sheets_metadata
        if metadata.typ == python_calamine.SheetTypeEnum.WorkSheet
        and metadata.visible == python_calamine.SheetVisibleEnum.Visible
    ]
    sheets = {
        name: workbook.get_sheet_by_name(name, load_merged_cells=False)
        for name in ([sheet] if sheet in names else names)
    }
    tables = {
        name: worksheet
        for name, worksheet in sheets.items()
        if worksheet.height > 1 and worksheet.width > 1
    } or {name: worksheet for name, worksheet in sheets.items() if worksheet.height}
    if not tables:
        raise DataError("the workbook is empty", code="empty_source")
    if len(tables) > 1:
        raise DataError(
            f"the sheets {format_names(tables)} all contain tables; set `sheet` to one of them",
            code="ambiguous_sheet",
        )
    rows = next(iter(tables.values())).to_python(skip_empty_area=False)
    head_rows = [[_format_header_cell(cell) for cell in row] for row in rows[:HEADER_SEARCH_ROWS]]
    header_index = find_header(head_rows, expected)
    frame = pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1), dtype=object).iloc[
        header_index + 1 :
    ]
    return extract_table_body(
        frame,
        resolve_column_names(head_rows[header_index], head_rows[header_index + 1 :], expected),
    )


def _format_header_cell(cell: Any) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
