"""Infers the type of each column from its name and a sample of its values."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from oddmill.errors import DataError
from oddmill.inference.schema import ColumnType
from oddmill.io.columns import MAX_COLUMNS, find_column_indices, format_names, normalize_column_name
from oddmill.io.numbers import convert_durations_to_seconds, parse_numbers
from oddmill.io.strings import BOOLEAN_TOKENS, MISSING_TOKENS, map_cells, normalize_category
from oddmill.io.timestamps import match_date_patterns

TYPE_INFERENCE_ROWS = 20_000
_MIN_SAMPLE_SIZE = 20
_RUNNING_TOTAL_SAMPLE_SIZE = 100
_MIN_RUNNING_TOTAL_CORRELATION = 0.995

_ID_NAME = re.compile(r"(?i:^|.*[\s_.-])(?i:id|uuid|guid)|.*[a-z]I[dD]|(?i:index|unnamed.*)")
_POSTAL_CODE_NAME = re.compile(r"(.*_)?(zip|zipcode|postcode|postal_code)")
_TIME_NAME = re.compile(r"(.*_)?(timestamp|time|date|datetime|ts|epoch|at)(_ms|_s)?")
_DATE_NAME = re.compile(r"(.*_)?(timestamp|date|datetime|at)|date_.*|day|time|when")
_LABEL_NAME = re.compile(r"label|(is_)?(anomaly|anomalous|outlier|fraud|change_?point)")
_NUMBER_WITH_UNIT = r"-?[$€£¥] ?-?[\d.,]+|-?[\d.,]+( [^\d\s]{1,6}|[%€°]|°[CF])"
_NUMBER_WITH_LETTERS = r"-?\d[\d.,']* ?[^\d\s.,'-]{1,6}|[^\d\s]{1,3} -?[\d.,']*\d[.,]\d+"


@dataclass(frozen=True)
class InferredColumnType:
    """The type of one column.

    Attributes:
        kind: The value for the column's entry in the settings.
        reason: An explanation for the user. Empty if the values alone show the type.
        code: Identifies the reason for programs. Unlike `reason`, it is stable.
    """

    kind: ColumnType | Literal["ignore"]
    reason: str = ""
    code: str | None = None


_EMPTY_COLUMN = InferredColumnType("ignore", "empty", "empty")
_IDENTIFIER_COLUMN = InferredColumnType("ignore", "identifier", "identifier")


def find_column(name: str, header: Sequence[str], setting_name: str) -> str:
    """Return the entry of `header` that matches `name`, which may differ in case or punctuation.

    Raises:
        DataError: No entry matches. The message starts with `setting_name`.
    """
    indices = find_column_indices((name,), tuple(header))
    if name in indices:
        return str(header[indices[name]])
    matches = difflib.get_close_matches(name, [str(column) for column in header], 1)
    hint = f"did you mean {matches[0]!r}?" if matches else f"the columns are {format_names(header)}"
    raise DataError(f"{setting_name}: there is no column {name!r}; {hint}", code="missing_column")


def infer_column_types(
    frame: pd.DataFrame, column_roles: Mapping[str, str]
) -> dict[str, InferredColumnType]:
    """Return the type of each column of `frame`.

    A column in `column_roles` is ignored, with its role as the reason, unless that role is `time`.

    Raises:
        DataError: There are too many columns, or duplicate names.
    """
    names = [str(name) for name in frame.columns]
    if len(names) > MAX_COLUMNS:
        raise DataError(
            f"the table has {len(names):,} columns; the limit is {MAX_COLUMNS:,}",
            code="limit_exceeded",
        )
    # Raises an error if names are duplicated.
    find_column_indices(tuple(names), tuple(names))
    column_types = {}
    for name, (_, column) in zip(names, frame.items(), strict=True):
        if column_roles.get(name) == "time":
            kind: ColumnType = "number" if _is_relative_time(name, column) else "timestamp"
            column_types[name] = InferredColumnType(kind, "time", "assigned_role")
        elif name in column_roles:
            column_types[name] = InferredColumnType("ignore", column_roles[name], "assigned_role")
        else:
            column_types[name] = _infer_column_type(name, column)
    return column_types


def find_running_totals(frame: pd.DataFrame, names: Sequence[str]) -> list[str]:
    """Return those of the number columns `names` that are monotonic at a nearly constant rate.

    A file that is sorted by a measurement is monotonic too, but its values follow their
    distribution and not a straight line.
    """
    if len(frame) < _RUNNING_TOTAL_SAMPLE_SIZE:
        return []
    last_index = min(len(frame), TYPE_INFERENCE_ROWS) - 1
    indices = np.linspace(0, last_index, _RUNNING_TOTAL_SAMPLE_SIZE).astype(int)
    sample = frame.iloc[indices].rename(columns=str)
    texts = {
        name: pd.Series(map_cells(sample[name], normalize_category), dtype="str")
        for name in names
        if name in sample
    }
    totals = []
    for name, (numbers, _) in parse_numbers(texts, "point", None).items():
        is_present = ~np.isnan(numbers)
        steps = np.diff(numbers[is_present])
        is_monotonic = (steps >= 0).all() or (steps <= 0).all()
        if is_monotonic and np.count_nonzero(steps) >= _RUNNING_TOTAL_SAMPLE_SIZE / 2:
            correlation = np.corrcoef(indices[is_present], numbers[is_present])[0, 1]
            if abs(correlation) >= _MIN_RUNNING_TOTAL_CORRELATION:
                totals.append(name)
    return totals


def _is_relative_time(name: str, column: pd.Series) -> bool:
    """Return whether a time column holds plain numbers, such as frames or elapsed seconds."""
    text = pd.Series(
        map_cells(column.iloc[:TYPE_INFERENCE_ROWS], normalize_category), dtype="str"
    ).dropna()
    if pd.api.types.is_datetime64_any_dtype(column) or match_date_patterns(text).mean() >= 0.5:
        return False
    numbers, is_invalid = parse_numbers({name: text}, "point", None)[name]
    if is_invalid.mean() > 0.5 or np.isnan(numbers).all():
        return False
    minimum = np.nanmin(numbers)
    maximum = np.nanmax(numbers)
    is_serial_date = (
        minimum > 30_000
        and maximum < 60_000
        and re.search("date|day|time|when", normalize_column_name(name))
    )
    is_compact_date = text.str.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d").all()
    return bool(minimum < 9e8 and not is_serial_date and not is_compact_date)


def _infer_column_type(name: str, column: pd.Series) -> InferredColumnType:
    if _LABEL_NAME.fullmatch(normalize_column_name(name)) and column.astype("str").nunique() <= 50:
        reason = "looks like a label; set it as `label` to use it"
        return InferredColumnType("ignore", reason, "probable_label")
    if pd.api.types.is_datetime64_any_dtype(column):
        return InferredColumnType("timestamp")
    column = convert_durations_to_seconds(column.dropna())
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        numbers = column.to_numpy(float)[:TYPE_INFERENCE_ROWS]
        return _infer_numeric_type(name, numbers) if len(numbers) else _EMPTY_COLUMN
    if len(column) > TYPE_INFERENCE_ROWS:
        column = column[column.astype("str") != ""].iloc[:TYPE_INFERENCE_ROWS]
    if any(isinstance(cell, list | dict | bytes | np.ndarray) for cell in column.iloc[:50]):
        return InferredColumnType("ignore", "contains lists or bytes", "nested_values")
    text = pd.Series(map_cells(column, normalize_category), dtype="str").dropna()
    text = text[~text.str.lower().isin(MISSING_TOKENS)]
    return _EMPTY_COLUMN if text.empty else _infer_text_type(name, text)


def _infer_text_type(name: str, text: pd.Series) -> InferredColumnType:
    """Infer the type from strings, of which none is a missing value."""
    lowercase = text.str.lower()
    if (
        lowercase.isin(BOOLEAN_TOKENS).mean() >= 0.98
        and lowercase.isin(BOOLEAN_TOKENS.keys() - {"0", "1"}).mean() >= 0.5
    ):
        return InferredColumnType("boolean")
    if match_date_patterns(text).mean() >= 0.5:
        return InferredColumnType("timestamp")
    numbers, is_invalid = parse_numbers({name: text}, "point", None)[name]
    is_zero_padded = text.str.fullmatch(r"0\d+").any() and text.str.fullmatch(r"\d+").all()
    # A placeholder such as "pending" may fill most rows of a column of measurements.
    has_placeholders = text[is_invalid].nunique() <= 3 and text[~is_invalid].nunique() >= 10
    if (is_invalid.mean() <= 0.5 or has_placeholders) and not is_zero_padded:
        if is_invalid.any():
            example = text[is_invalid].mode().iloc[0][:40]
            reason = (
                f"{is_invalid.sum():,} values, such as {example!r}, are not numbers; list any that"
                " mean a missing value under `missing`"
            )
            return InferredColumnType("number", reason, "invalid_numbers")
        return _infer_numeric_type(name, numbers)
    if _has_unit(text):
        reason = f"remove the unit from values such as {text.iloc[0]!r}"
        return InferredColumnType("number", reason, "numbers_with_unit")

    unique_count = text.nunique()
    if len(text) >= _MIN_SAMPLE_SIZE:
        if unique_count > 0.5 * len(text) and text.str.count(r"\s+").mean() >= 3:
            return InferredColumnType("ignore", "free text", "free_text")
        if unique_count > 0.9 * len(text):
            return _IDENTIFIER_COLUMN
    reason = f"{unique_count:,} values" if unique_count > 1 else "1 value"
    if is_zero_padded:
        return InferredColumnType("category", f"{reason}, some with leading zeros", "zero_padded")
    return InferredColumnType("category", reason, "repeated_strings")


def _has_unit(text: pd.Series) -> bool:
    """Return whether the values are numbers with a unit, such as `$12` or `12 kg`.

    Forms such as `12kg` and `CHF 1.50` resemble codes, so they need many distinct values.
    """
    if text.str.fullmatch(_NUMBER_WITH_UNIT).mean() >= 0.9:
        return text.nunique() > 2
    alphanumeric = text[text.str.fullmatch(_NUMBER_WITH_LETTERS)]
    unit_counts = alphanumeric.str.replace(r"[-\d.,' ]", "", regex=True).value_counts()
    return alphanumeric.nunique() > _MIN_SAMPLE_SIZE and unit_counts.iloc[0] >= 0.9 * len(text)


def _infer_numeric_type(name: str, numbers: np.ndarray) -> InferredColumnType:
    minimum = numbers.min()
    maximum = numbers.max()
    normalized_name = normalize_column_name(name)
    if _DATE_NAME.fullmatch(normalized_name) and minimum > 30_000 and maximum < 60_000:
        return InferredColumnType("timestamp", "spreadsheet serial dates", "serial_date")
    # In seconds or in milliseconds.
    if _TIME_NAME.fullmatch(normalized_name) and any(
        9e8 * scale < minimum and maximum < 4e9 * scale for scale in (1, 1e3)
    ):
        return InferredColumnType("timestamp", "Unix time", "unix_time")
    if (numbers != np.round(numbers)).any():
        return InferredColumnType("number")
    unique_count = len(np.unique(numbers))
    value_count = len(numbers)
    has_id_name = _ID_NAME.fullmatch(name)
    if value_count >= _MIN_SAMPLE_SIZE and unique_count > 0.9 * value_count:
        span = np.ptp(numbers) + 1
        is_counter = (np.diff(numbers) > 0).all() and span <= 10 * value_count
        is_dense_range = unique_count == value_count and span <= 1.1 * value_count
        if has_id_name or is_counter or is_dense_range:
            return _IDENTIFIER_COLUMN
    if has_id_name or _POSTAL_CODE_NAME.fullmatch(normalized_name):
        return InferredColumnType("category", f"{unique_count:,} codes", "numeric_codes")
    return InferredColumnType("number")
