"""Parses timestamps in common formats into Unix time in seconds."""

import numpy as np
import pandas as pd

from oddmill.errors import DataError
from oddmill.io.dialect import DetectedDialect
from oddmill.io.number_parser import ParsedColumn
from oddmill.io.strings import MISSING_TOKENS

_DAY_AND_MONTH = r"^(\d{1,2})([./-])(\d{1,2})[./-](?:\d{4}|\d{2})(?:$|[ T,])"
_DATE = (
    r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}(?:$|[ T])|\d{1,2}[./-]\d{1,2}[./-](?:\d{4}|\d{2})(?:$|[ T,])"
    r"|(?:\w+,? )?\d{1,2}[ -][A-Za-z]{3,9}\.?[ -]\d{2}|(?:\w+,? )?[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
)
_YEAR_LAST_DATE = r"^(\d\d?)[./-](\d\d?)[./-](\d{4})($| \d\d?:)"
_ABOVE_12 = r"(?:1[3-9]|[2-9]\d)"
_YEAR = r"(?:\d{4}|\d{2})(?:$|[ T,])"
_PATTERN_BY_DATE_ORDER = {
    "day-first": rf"\s*{_ABOVE_12}[./-]\d\d?[./-]{_YEAR}",
    "month-first": rf"\s*\d\d?[./-]{_ABOVE_12}[./-]{_YEAR}",
}
_UNIX_EPOCH_SPREADSHEET_DAYS = 25_569


def match_date_patterns(text: pd.Series) -> pd.Series:
    """Return a mask of the cells of `text` that start with a date."""
    return text.str.match(_DATE)


def parse_timestamps(
    name: str, column: pd.Series, date_order: str | None, dialect: DetectedDialect | None = None
) -> ParsedColumn:
    """Parse the column `name` into seconds. A time without a zone is UTC.

    `date_order` applies if no date in the file, whose `dialect` this is, determines the order.

    Raises:
        DataError: The order of day and month is ambiguous or inconsistent.
    """
    if pd.api.types.is_datetime64_any_dtype(column):
        return _convert_to_seconds(pd.to_datetime(column, utc=True)), np.zeros(len(column), bool)
    text = column.astype("str").fillna("").str.strip()
    is_missing = text.str.lower().isin(MISSING_TOKENS).to_numpy()
    date_text = text.where(match_date_patterns(text))
    iso_text = date_text.where(date_text.str.match(r"\d{4}"))
    seconds = _convert_to_seconds(
        pd.to_datetime(iso_text, format="ISO8601", utc=True, errors="coerce")
    )

    is_unparsed = np.isnan(seconds) & date_text.notna().to_numpy()
    if is_unparsed.any():
        unparsed_text = text[is_unparsed]
        dayfirst = _is_day_first(name, unparsed_text, date_order, dialect or DetectedDialect(list))
        # Most dates can be reordered to ISO 8601, which parses fifty times as fast.
        reordered = unparsed_text.str.replace(
            _YEAR_LAST_DATE, r"\3-\2-\1\4" if dayfirst else r"\3-\1-\2\4", regex=True
        )
        reordered = reordered.where(reordered != unparsed_text)
        seconds[is_unparsed] = _convert_to_seconds(
            pd.to_datetime(reordered, format="ISO8601", utc=True, errors="coerce")
        )
        is_unparsed &= np.isnan(seconds)
        for is_non_iso in (True, False):
            mask = is_unparsed & (iso_text.isna().to_numpy() == is_non_iso)
            seconds[mask] = _convert_to_seconds(
                pd.to_datetime(
                    text[mask],
                    format="mixed",
                    dayfirst=dayfirst and is_non_iso,
                    utc=True,
                    errors="coerce",
                )
            )
    is_unparsed = date_text.isna().to_numpy() & ~is_missing
    if is_unparsed.any():
        seconds[is_unparsed] = _parse_numeric_timestamps(
            pd.to_numeric(text[is_unparsed], errors="coerce").to_numpy(float)
        )
    return seconds, np.isnan(seconds) & ~is_missing


def _convert_to_seconds(times: pd.Series) -> np.ndarray:
    microseconds = times.dt.tz_localize(None).to_numpy("datetime64[us]")
    return np.where(np.isnat(microseconds), np.nan, microseconds.astype(np.int64) / 1e6)


def _is_day_first(
    name: str, text: pd.Series, date_order: str | None, dialect: DetectedDialect
) -> bool:
    parts = text.str.extract(_DAY_AND_MONTH).dropna()
    first = parts[0].astype(int)
    second = parts[2].astype(int)
    required_orders = dialect.date_orders.setdefault(name, set())
    required_orders |= _find_required_orders(text)
    if not required_orders and (first != second).any() and name not in dialect.date_scanned_columns:
        dialect.date_scanned_columns.add(name)
        chunk_orders = (
            _find_required_orders(chunk[name].astype("str"))
            for chunk in dialect.scan_columns([name])
        )
        required_orders |= next(filter(None, chunk_orders), set())
    if len(required_orders) > 1:
        raise DataError(
            f"column {name!r} mixes day-first and month-first dates", code="inconsistent_date_order"
        )
    if required_orders:
        return "day-first" in required_orders
    if date_order:
        return date_order == "day-first"
    ambiguous_dates = parts[(first != second) & (parts[1] != ".")]
    if len(ambiguous_dates):
        row = ambiguous_dates.index[0]
        raise DataError(
            f"column {name!r}, row {row}: {text.loc[[row]].iloc[0]!r} may have the day or the "
            "month first; set `dates` to day-first or month-first",
            code="ambiguous_date_order",
        )
    return True


def _find_required_orders(text: pd.Series) -> set[str]:
    """Return the date orders that at least one cell of `text` requires."""
    return {
        order for order, pattern in _PATTERN_BY_DATE_ORDER.items() if text.str.match(pattern).any()
    }


def _parse_numeric_timestamps(numbers: np.ndarray) -> np.ndarray:
    """Parse spreadsheet days, 20240131, or Unix time in any unit. Their ranges do not overlap."""
    seconds = np.full(len(numbers), np.nan)
    is_spreadsheet_date = (numbers > 10_000) & (numbers < 100_000)
    seconds[is_spreadsheet_date] = np.round(
        (numbers[is_spreadsheet_date] - _UNIX_EPOCH_SPREADSHEET_DAYS) * 86_400, 3
    )
    is_compact_date = (numbers > 19_000_000) & (numbers < 22_000_000)
    digits = pd.Series(numbers[is_compact_date].astype(int).astype(str), dtype="str")
    seconds[is_compact_date] = _convert_to_seconds(
        pd.to_datetime(digits, format="%Y%m%d", utc=True, errors="coerce")
    )
    for unit in (1, 1e3, 1e6, 1e9):
        is_unix_time = (numbers >= 1e8 * unit) & (numbers < 1e10 * unit)
        seconds[is_unix_time] = numbers[is_unix_time] / unit
    return seconds
