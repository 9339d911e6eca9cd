"""Normalizes categories, ids, booleans and labels, so that they are equal in all file formats."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

MISSING_TOKENS = frozenset(
    ["", "-", "--", "?", "na", "n/a", "n.a.", "#n/a", "nan", "nat", "null", "none"]
)
BOOLEAN_TOKENS = dict.fromkeys(["true", "t", "yes", "y", "1"], 1.0) | dict.fromkeys(
    ["false", "f", "no", "n", "0"], 0.0
)

_TYPOGRAPHIC_TO_ASCII = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014\u2212", "''\"\"-----", "\0\u200b\ufeff"
)
_INTEGRAL_FLOAT = re.compile(r"-?(0|[1-9]\d*)\.0")


def cell_to_text(value: Any) -> str | None:
    """Return `value` as text, or None if it is missing. Integral floats lose their `.0`."""
    if isinstance(value, str):
        return value.strip() or None
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating):
        return (
            None if value != value else str(int(value)) if float(value).is_integer() else str(value)
        )
    return str(value)


def normalize_category(value: Any) -> str | None:
    """As `cell_to_text`, with one form for booleans, integers and accents in all file formats."""
    return (
        _normalize_cell_cached(value)
        if type(value) is str and len(value) < 100
        else _normalize_cell(value)
    )


def _normalize_cell(value: Any) -> str | None:
    text = cell_to_text(value)
    if text is None:
        return None
    if text[-2:] == ".0" and _INTEGRAL_FLOAT.fullmatch(text):
        return text[:-2]
    if text in ("True", "TRUE", "False", "FALSE"):
        return text.lower()
    return unicodedata.normalize("NFC", text)


_normalize_cell_cached = lru_cache(maxsize=4_096)(_normalize_cell)


@lru_cache(maxsize=4_096)
def normalize_text(text: str) -> str:
    """Return `text` without differences in case, whitespace and typographic punctuation."""
    return " ".join(
        unicodedata.normalize("NFKC", text.translate(_TYPOGRAPHIC_TO_ASCII)).casefold().split()
    )


def map_cells(column: pd.Series | np.ndarray, convert: Callable[[Any], Any]) -> np.ndarray:
    """Apply `convert` to each cell of `column`; in a typed column, once per distinct value."""
    if isinstance(column, np.ndarray) or column.dtype == object:
        return np.fromiter(map(convert, column), object, len(column))
    codes, unique_values = column.factorize()
    return np.fromiter(map(convert, [*unique_values.tolist(), None]), object)[codes]


def parse_boolean(value: Any) -> float:
    """Return `value` as 1 or 0, NaN if it is missing, or infinity if it is invalid."""
    text = (normalize_category(value) or "").lower()
    return np.nan if text in MISSING_TOKENS else BOOLEAN_TOKENS.get(text, np.inf)


def parse_labels(column: pd.Series, normal: str | None) -> np.ndarray:
    """Return for each cell None (unknown), an empty string (normal) or the type of anomaly.

    `normal` is the label of normal rows, 0 or false by default.
    """
    normal_token = (normalize_category(normal) or "0").casefold()
    normal_tokens = {
        text for text in BOOLEAN_TOKENS if BOOLEAN_TOKENS[text] == BOOLEAN_TOKENS.get(normal_token)
    } | {normal_token}

    def parse_label(value: Any) -> str | None:
        text = (normalize_category(value) or "").casefold()
        return "" if text in normal_tokens else None if text in MISSING_TOKENS else text

    return map_cells(column, parse_label)
