"""Converts whole columns to typed values and back, with pandas."""

from typing import Any

import numpy as np
import pandas as pd

from oddmill.inference.schema import Schema
from oddmill.io.dialect import DetectedDialect, mask_missing_codes
from oddmill.io.number_parser import ParsedColumn
from oddmill.io.numbers import parse_numbers
from oddmill.io.strings import map_cells, normalize_category, parse_boolean
from oddmill.io.timestamps import parse_timestamps

_TYPE_DESCRIPTIONS = {
    "number": "a finite number",
    "boolean": "true or false",
    "timestamp": "a timestamp",
}


def parse_columns(
    rows: pd.DataFrame | np.ndarray,
    column_indices: dict[str, int],
    schema: Schema,
    separator: str | None,
    dialect: DetectedDialect | None = None,
) -> tuple[np.ndarray, dict[str, np.ndarray], dict[int, tuple[str, str]]]:
    """Return the `numeric_values`, `non_numeric_columns` and `errors` of a `FeatureBatch`.

    `column_indices` locates each feature of `schema` in `rows`. See `parse_frame` for the rest.
    """
    frame = pd.DataFrame(rows, dtype=object) if isinstance(rows, np.ndarray) else rows
    options = schema.spelling
    columns = {
        name: mask_missing_codes(frame.iloc[:, column_indices[name]], options.missing)
        for name in schema.features
    }

    parsed = parse_numbers(
        {name: columns[name] for name in schema.numeric_columns},
        options.decimal,
        separator,
        dialect,
    )
    numeric_values = np.empty((len(frame), len(schema.numeric_columns)), order="F")
    for index, name in enumerate(schema.numeric_columns):
        numeric_values[:, index] = parsed[name][0]
    if options.missing:
        numeric_values[np.isin(numeric_values, options.numeric_missing_codes)] = np.nan

    non_numeric_columns = {}
    for name, column_type in schema.features.items():
        if column_type == "category":
            non_numeric_columns[name] = map_cells(columns[name], normalize_category)
        elif column_type != "number":
            parsed[name] = (
                _parse_booleans(columns[name])
                if column_type == "boolean"
                else parse_timestamps(name, columns[name], options.dates, dialect)
            )
            non_numeric_columns[name] = parsed[name][0]

    errors: dict[int, tuple[str, str]] = {}
    for name, (_, is_invalid) in parsed.items():
        if is_invalid.any():
            expected = _TYPE_DESCRIPTIONS[schema.features[name]]
            for row, cell in zip(
                np.flatnonzero(is_invalid), columns[name][is_invalid], strict=True
            ):
                errors.setdefault(int(row), (name, f"{str(cell)[:80]!r} is not {expected}"))
    return numeric_values, non_numeric_columns, errors


def normalize_category_column(column: pd.Series) -> Any:
    """Apply `normalize_category` to `column`, with a fast path for ids that are already normal."""
    if pd.api.types.is_integer_dtype(column):
        return column.astype("str").array
    if isinstance(column.dtype, pd.StringDtype):
        is_normalized = column.str.fullmatch("[!-~]([ -~]*[!-~])?") & ~column.str.endswith(".0")
        if is_normalized.all() and not column.str.lower().isin(["true", "false"]).any():
            return column.astype("str").array
    return map_cells(column, normalize_category)


def _parse_booleans(column: pd.Series) -> ParsedColumn:
    values = map_cells(column, parse_boolean).astype(float)
    is_invalid = np.isinf(values)
    return np.where(is_invalid, np.nan, values), is_invalid


def make_typed_frame(columns: dict[str, np.ndarray], schema: Schema) -> pd.DataFrame:
    """Return the parsed `columns` as a DataFrame with the types of `schema`."""
    return pd.DataFrame(
        {
            name: _convert_to_pandas_array(values, schema.features[name])
            for name, values in columns.items()
        }
    )


def _convert_to_pandas_array(values: np.ndarray, column_type: str) -> Any:
    if column_type == "category":
        return pd.array(values, dtype="str")
    if column_type == "boolean":
        return pd.array(values, dtype="boolean")
    if column_type == "timestamp":
        return np.round(values * 1e6).astype("datetime64[us]")
    return values
