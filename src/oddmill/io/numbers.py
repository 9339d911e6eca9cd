"""Parses a file's number columns together, since one can determine another's decimal mark."""

from collections.abc import Collection, Mapping
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pandas as pd

from oddmill.errors import DataError
from oddmill.io.dialect import DetectedDialect
from oddmill.io.number_parser import NumberParser, ParsedColumn, mask_infinite

_NUMBER_TYPES = (float, int, Decimal, np.floating, np.integer)


def parse_numbers(
    columns: Mapping[str, pd.Series],
    decimal: str | None,
    separator: str | None,
    dialect: DetectedDialect | None = None,
) -> dict[str, ParsedColumn]:
    """Parse `columns` as numbers, and return the results by name.

    A column's decimal mark is the one that most of its cells require, else the one that the other
    columns agree on, else `decimal`. For a chunk, `dialect` makes that a decision about the whole
    file. `separator` is the file's field separator, if it has one.

    Raises:
        DataError: The decimal mark is ambiguous, or differs from that of earlier chunks.
    """
    dialect = dialect or DetectedDialect(lambda: [pd.DataFrame(columns)])
    split_columns = {name: _split_typed_and_text(column) for name, column in columns.items()}
    parsers = {name: parser for name, (_, parser) in split_columns.items() if parser}
    for name in parsers:
        required_marks = parsers[name].get_required_decimal_marks()
        dialect.decimal_marks.setdefault(name, set()).update(required_marks)
    _collect_votes(
        dialect, [name for name in parsers if len(dialect.decimal_marks[name]) > 1], columns
    )

    parsed = {}
    for name, (typed_values, parser) in split_columns.items():
        mark = None
        if parser and (
            dialect.decimal_marks[name]
            or name in dialect.applied_decimal_marks
            or len(parser.find_ambiguous_cells())
        ):
            mark = (
                _detect_decimal_mark(name, dialect, columns)
                or decimal
                or _get_default_mark(name, parser, separator)
            )
            if dialect.applied_decimal_marks.setdefault(name, mark) != mark:
                raise DataError(
                    f"column {name!r} was parsed with a decimal"
                    f" {dialect.applied_decimal_marks[name]} before row {columns[name].index[0]},"
                    " but later rows contradict that; use one decimal mark in all rows",
                    code="inconsistent_decimal_mark",
                )
        if parser and typed_values is not None:
            values, is_invalid = parser.parse_values(mark)
            values, is_infinite = mask_infinite(
                np.where(np.isnan(typed_values), values, typed_values)
            )
            parsed[name] = values, is_invalid | is_infinite
        else:
            parsed[name] = (
                parser.parse_values(mark) if parser else mask_infinite(np.asarray(typed_values))
            )
    return parsed


def convert_durations_to_seconds(column: pd.Series) -> pd.Series:
    """Return a `column` of durations in seconds, and any other column unchanged."""
    if pd.api.types.infer_dtype(column) in ("timedelta", "timedelta64"):
        return pd.to_timedelta(column).dt.total_seconds()
    return column


def _split_typed_and_text(column: pd.Series) -> tuple[np.ndarray | None, NumberParser | None]:
    """Return the values of the typed cells (from JSON or a workbook), and a parser of the rest."""
    column = convert_durations_to_seconds(column)
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_complex_dtype(column):
        return column.to_numpy(float, na_value=np.nan), None
    if column.dtype != object:
        return None, NumberParser(column.astype("str"))
    if pd.api.types.infer_dtype(column) == "floating":
        return column.to_numpy(float, na_value=np.nan), None
    typed_values = np.fromiter(map(_convert_typed_cell, column.to_numpy()), float, len(column))
    return typed_values, NumberParser(column.where(np.isnan(typed_values)).astype("str"))


def _convert_typed_cell(cell: object) -> float:
    if isinstance(cell, timedelta | np.timedelta64):
        return pd.Timedelta(cell).total_seconds()
    try:
        return float(cell) if isinstance(cell, _NUMBER_TYPES) and type(cell) is not bool else np.nan
    except OverflowError:
        return np.inf


def _detect_decimal_mark(
    name: str, dialect: DetectedDialect, columns: Collection[str]
) -> str | None:
    def get_column_marks(column: str) -> set[str]:
        votes = dialect.decimal_votes.get(column)
        if votes is None:
            return dialect.decimal_marks.get(column, set())
        return {"point" if votes > 0 else "comma"} if votes else set()

    def get_candidate_marks() -> set[str]:
        return get_column_marks(name) or set().union(*map(get_column_marks, columns))

    if len(get_candidate_marks()) != 1:
        _collect_votes(dialect, columns, columns)
    return next(iter(get_candidate_marks())) if len(get_candidate_marks()) == 1 else None


def _collect_votes(
    dialect: DetectedDialect, names: Collection[str], columns: Collection[str]
) -> None:
    """Count the votes of `names` in the whole file. A second scan covers all other `columns`."""
    if set(names) <= dialect.decimal_votes.keys():
        return
    votes = {
        name: 0
        for name in (columns if dialect.decimal_votes else names)
        if name not in dialect.decimal_votes
    }
    for chunk in dialect.scan_columns(list(votes)):
        for name, column in chunk.items():
            parser = _split_typed_and_text(column)[1]
            votes[name] += parser.count_decimal_votes() if parser else 0
    dialect.decimal_votes |= votes


def _get_default_mark(name: str, parser: NumberParser, separator: str | None) -> str:
    """Return "point". `1,234` is ambiguous, and so is `1.234` if `separator` is a semicolon."""
    ambiguous_cells = parser.find_ambiguous_cells()
    if separator != ";":
        ambiguous_cells = ambiguous_cells[ambiguous_cells.str.contains(",")]
    if len(ambiguous_cells):
        raise DataError(
            f"column {name!r}, row {ambiguous_cells.index[0]}: {ambiguous_cells.iloc[0]!r} may have"
            " a decimal mark or a thousands separator; set `decimal` to point or comma",
            code="ambiguous_decimal_mark",
        )
    return "point"
