"""Parses raw cells into typed values, for training, scoring and serving alike.

Cells that are already typed are read with NumPy alone, so that the server need not load pandas.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from oddmill.errors import DataError
from oddmill.inference.schema import Schema
from oddmill.io.columns import find_column_indices, format_names, get_user_columns
from oddmill.io.strings import map_cells, normalize_category, parse_boolean

if TYPE_CHECKING:
    import pandas as pd

    from oddmill.io.dialect import DetectedDialect

_MAX_FAST_PATH_CELLS = 100_000
_PLAIN_NUMBER_TYPES = frozenset([float, int, type(None), np.float64, np.int64])


@dataclass(frozen=True)
class FeatureBatch:
    """The typed feature values of n rows. A missing value is NaN, or None in a category.

    Attributes:
        schema: The columns and their types.
        numeric_values: The number columns, of shape (n, number columns).
        non_numeric_columns: The other columns by name: booleans as 0 or 1, timestamps in seconds
            and categories as text.
        errors: The column and the reason, by the index of each invalid row.
        source_refs: Any further input of the scores, indexed like the rows: the `Blob` of each
            file, or a `StreamIndex`.
    """

    schema: Schema
    numeric_values: np.ndarray
    non_numeric_columns: dict[str, np.ndarray]
    errors: dict[int, tuple[str, str]]
    source_refs: Any = None

    def __len__(self) -> int:
        return len(self.numeric_values)

    @staticmethod
    def concatenate(parts: list[FeatureBatch]) -> FeatureBatch:
        """Join `parts`, which have one schema. If there are several, `errors` is dropped."""
        if len(parts) == 1:
            return parts[0]
        non_numeric_columns = {
            name: np.concatenate([part.non_numeric_columns[name] for part in parts])
            for name in parts[0].non_numeric_columns
        }
        numeric_values = np.concatenate([part.numeric_values for part in parts])
        part_refs = [part.source_refs for part in parts]
        source_refs = None if part_refs[0] is None else _concatenate_source_refs(part_refs)
        return FeatureBatch(parts[0].schema, numeric_values, non_numeric_columns, {}, source_refs)

    def take(self, rows: np.ndarray | slice) -> FeatureBatch:
        """Return the rows that `rows` selects, without `errors`."""
        non_numeric_columns = {
            name: column[rows] for name, column in self.non_numeric_columns.items()
        }
        source_refs = None if self.source_refs is None else self.source_refs[rows]
        return FeatureBatch(
            self.schema, self.numeric_values[rows], non_numeric_columns, {}, source_refs
        )

    def drop_ordering_columns(self) -> FeatureBatch:
        """Return the batch without the series and time columns of a sequence."""
        schema = self.schema.model_input_schema
        return FeatureBatch(
            schema,
            self.numeric_values[:, : len(schema.numeric_columns)],
            self.non_numeric_columns,
            {},
        )

    def select_columns(self, schema: Schema) -> FeatureBatch:
        """Return the columns of `schema`, which must be a subset of the batch's."""
        indices = [self.schema.numeric_columns.index(name) for name in schema.numeric_columns]
        non_numeric_columns = {
            name: self.non_numeric_columns[name]
            for name in schema.features
            if name in self.non_numeric_columns
        }
        return FeatureBatch(schema, self.numeric_values[:, indices], non_numeric_columns, {})

    def require_valid(self, row_names: Any) -> FeatureBatch:
        """Return this batch, or raise `DataError` that names an invalid row by `row_names`."""
        if self.errors:
            index = min(self.errors)
            column, reason = self.errors[index]
            suffix = f" ({len(self.errors):,} rows are invalid)" if len(self.errors) > 1 else ""
            raise DataError(
                f"row {row_names[index]}, column {column!r}: {reason}{suffix}", code="invalid_value"
            )
        return self

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return a view of each column, in the order of the schema."""
        columns = (
            dict(zip(self.schema.numeric_columns, self.numeric_values.T, strict=True))
            | self.non_numeric_columns
        )
        return {name: columns[name] for name in self.schema.features}

    def to_frame(self) -> pd.DataFrame:
        """Return the features as a DataFrame with typed columns."""
        from oddmill.inference.parsing import make_typed_frame

        return make_typed_frame(self.get_columns(), self.schema)


def _concatenate_source_refs(parts: list[Any]) -> Any:
    return (
        np.concatenate(parts) if isinstance(parts[0], np.ndarray) else parts[0].concatenate(parts)
    )


def parse_frame(
    frame: pd.DataFrame,
    schema: Schema,
    separator: str | None = None,
    dialect: DetectedDialect | None = None,
) -> FeatureBatch:
    """Parse the features of `schema` from `frame`, by name. Other columns are ignored.

    A chunk of a file needs that file's `separator` and `dialect`. Invalid rows are listed in the
    batch's `errors`.

    Raises:
        DataError: A column is missing or duplicated, or its format is ambiguous.
    """
    header = tuple(frame.columns.tolist())
    # Taking columns from a DataFrame costs more than scoring a few rows does.
    batch = (
        _read_typed_cells(header, frame.to_numpy(), schema)
        if frame.size <= _MAX_FAST_PATH_CELLS
        else None
    )
    return _flag_missing_times(
        _parse_with_pandas(header, frame, schema, separator, dialect) if batch is None else batch
    )


def parse_cells(header: tuple[Any, ...], cells: np.ndarray, schema: Schema) -> FeatureBatch:
    """As `parse_frame`, for the 2-D array `cells` with the column names `header`."""
    batch = _read_typed_cells(header, cells, schema)
    return _flag_missing_times(
        _parse_with_pandas(header, cells, schema) if batch is None else batch
    )


def _flag_missing_times(batch: FeatureBatch) -> FeatureBatch:
    schema = batch.schema
    if schema.traits.is_ordered and schema.time in schema.features:
        for row in np.flatnonzero(np.isnan(batch.get_columns()[schema.time])).tolist():
            batch.errors.setdefault(row, (schema.time, "a row of a sequence needs its time"))
    return batch


def _parse_with_pandas(
    header: tuple[Any, ...],
    rows: Any,
    schema: Schema,
    separator: str | None = None,
    dialect: DetectedDialect | None = None,
) -> FeatureBatch:
    from oddmill.inference.parsing import parse_columns

    column_indices = _locate_columns(schema.feature_names, schema.numeric_columns, header)[0]
    return FeatureBatch(schema, *parse_columns(rows, column_indices, schema, separator, dialect))


@lru_cache(maxsize=64)
def _locate_columns(
    feature_names: tuple[str, ...], numeric_names: tuple[str, ...], header: tuple[Any, ...]
) -> tuple[dict[str, int], np.ndarray, list[str]]:
    """Return each feature's index in `header`, those of the numbers, and the other names."""
    column_indices = find_column_indices(feature_names, header)
    if missing := [name for name in feature_names if name not in column_indices]:
        subject = "column {} is" if len(missing) == 1 else "columns {} are"
        raise DataError(
            f"{subject.format(format_names(missing))} missing;"
            f" found {format_names(get_user_columns(header))}",
            code="missing_column",
        )
    numeric_set = set(numeric_names)
    non_numeric_names = [name for name in feature_names if name not in numeric_set]
    return (
        column_indices,
        np.array([column_indices[name] for name in numeric_names], int),
        non_numeric_names,
    )


def _read_typed_cells(
    header: tuple[Any, ...], cells: np.ndarray, schema: Schema
) -> FeatureBatch | None:
    """Return the batch, or None if a cell needs parsing or is invalid."""
    column_indices, numeric_indices, non_numeric_names = _locate_columns(
        schema.feature_names, schema.numeric_columns, header
    )
    numeric_cells = cells[:, numeric_indices]
    missing_codes = schema.spelling.missing
    if cells.dtype == object:
        if not _PLAIN_NUMBER_TYPES.issuperset(map(type, numeric_cells.ravel().tolist())):
            return None
    elif non_numeric_names or cells.dtype.kind not in "fiub":
        return None
    try:
        numeric_values = numeric_cells.astype(float, copy=False)
        non_numeric_columns: dict[str, np.ndarray] = {}
        for name in non_numeric_names:
            column_type = schema.features[name]
            column = cells[:, column_indices[name]]
            if missing_codes:
                column = map_cells(
                    column, lambda cell: None if normalize_category(cell) in missing_codes else cell
                )
            if column_type == "category":
                non_numeric_columns[name] = map_cells(column, normalize_category)
            else:
                non_numeric_columns[name] = map_cells(
                    column, parse_boolean if column_type == "boolean" else _parse_iso_timestamp
                ).astype(float)
                if np.isinf(non_numeric_columns[name]).any():
                    return None
    except OverflowError, ValueError:
        return None
    if np.isinf(numeric_values).any():
        return None
    if missing_codes:
        numeric_values = np.where(
            np.isin(numeric_values, schema.spelling.numeric_missing_codes), np.nan, numeric_values
        )
    return FeatureBatch(schema, numeric_values, non_numeric_columns, {})


def _parse_iso_timestamp(cell: Any) -> float:
    """Return a datetime or an ISO timestamp in seconds, and infinity for any other format."""
    if isinstance(cell, str) and cell[4:5] == cell[7:8] == "-" and cell[10:11] in ("", " ", "T"):
        cell = datetime.fromisoformat(cell)
    if isinstance(cell, datetime):
        return (cell if cell.tzinfo else cell.replace(tzinfo=UTC)).timestamp()
    return np.nan if cell is None else np.inf
