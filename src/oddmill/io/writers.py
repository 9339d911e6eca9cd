"""Writes tables as CSV, TSV, Parquet or JSON Lines."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from oddmill.errors import DataError
from oddmill.io.files import atomic_write

OUTPUT_FORMATS = (".csv", ".tsv", ".parquet", ".jsonl")

_FORMULA = r"[=+\-@\t\r]"
_NUMBER = r"[-+]?[\d.]+([eE][-+]?\d+)?"


def check_output_format(path: Path) -> None:
    """Raise `DataError` unless the extension of `path` is one of `OUTPUT_FORMATS`."""
    if path.suffix.lower() not in OUTPUT_FORMATS:
        raise DataError(
            f"{path}: the extension must be one of {', '.join(OUTPUT_FORMATS)}",
            code="unsupported_format",
        )


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` to `path` atomically, in the format that its extension implies."""
    with TableWriter(path) as writer:
        writer.write(frame)


class TableWriter(ExitStack):
    """Writes a table in chunks. The file at `path` appears atomically when the context exits.

    If `path` is None, it writes CSV to standard output.
    """

    def __init__(self, path: Path | None) -> None:
        super().__init__()
        if path:
            check_output_format(path)
        self._path = path
        self._suffix = path.suffix.lower() if path else ".csv"
        self._file: Any = None

    def write(self, frame: pd.DataFrame) -> None:
        """Append `frame`, which must have the same columns as the earlier chunks."""
        is_first_chunk = self._file is None
        if is_first_chunk:
            self._file = self._open_output()
        elif frame.empty:
            return
        if self._suffix == ".parquet":
            table = pa.Table.from_pandas(frame, preserve_index=False)
            if is_first_chunk:
                self._file = self.enter_context(
                    pyarrow.parquet.ParquetWriter(self._file, table.schema)
                )
            self._file.write_table(table)
        elif self._suffix == ".jsonl":
            self._file.write(
                frame.to_json(orient="records", lines=True, force_ascii=False).encode()
            )
        else:
            _write_csv(frame, self._file, "\t" if self._suffix == ".tsv" else ",", is_first_chunk)

    def _open_output(self) -> IO[bytes]:
        if self._path is None:
            self.callback(sys.stdout.flush)
            return sys.stdout.buffer
        return self.enter_context(self.enter_context(atomic_write(self._path)).open("wb"))


def _write_csv(frame: pd.DataFrame, file: IO[bytes], separator: str, include_header: bool) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    columns = [
        _escape_formulas(column) if pd.api.types.is_string_dtype(column.dtype) else column
        for _, column in frame.items()
    ]
    names = _escape_formulas(pd.Series(frame.columns, dtype="str"))
    special_characters = f'["\r\n{separator}]'
    text_columns = [
        column for column in [names, *columns] if pd.api.types.is_string_dtype(column.dtype)
    ]
    quoting_style = (
        "needed"
        if any(text.str.contains(special_characters).any() for text in text_columns)
        else "none"
    )
    options = pyarrow.csv.WriteOptions(
        include_header=include_header,
        delimiter=separator,
        quoting_style=quoting_style,
        quoting_header=quoting_style,
    )
    pyarrow.csv.write_csv(
        pa.table([pa.array(column) for column in columns], names.tolist()), file, options
    )


def _escape_formulas(column: pd.Series) -> pd.Series:
    text = column.astype("str")
    is_formula = text.str.match(_FORMULA)
    return (
        text.mask(is_formula & ~text.str.fullmatch(_NUMBER), "'" + text)
        if is_formula.any()
        else text
    )
