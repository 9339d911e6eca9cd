"""Recognizes an observation in another export, where its values may be rounded."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

_MAX_DECIMALS = 6
# In standard deviations: 0.3 rounds to 0, but not in a column whose values are all below 1.
_MAX_ROUNDING = 0.5
# Bounds the pairs to compare where many rows share a key.
_MAX_ROWS_PER_KEY = 100


def match_observations(
    rows: pd.DataFrame, known_rows: pd.DataFrame, key: str, features: Iterable[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Pair typed rows that have the same `key` and, up to rounding, the same `features`.

    Features that either frame lacks are not compared.

    Returns:
        The positions in `rows`, and those of their matches in `known_rows`.
    """
    if key not in rows or key not in known_rows:
        return np.empty(0, int), np.empty(0, int)
    left = pd.DataFrame({"key": rows[key].array, "row": np.arange(len(rows))}).dropna()
    right = pd.DataFrame(
        {"key": known_rows[key].array, "known": np.arange(len(known_rows))}
    ).dropna()
    pairs = left.merge(right.groupby("key").tail(_MAX_ROWS_PER_KEY), on="key")
    row_indices = pairs["row"].to_numpy()
    known_indices = pairs["known"].to_numpy()
    for name in features:
        if name in rows and name in known_rows and len(row_indices):
            first = rows[name].iloc[row_indices].reset_index(drop=True)
            second = known_rows[name].iloc[known_indices].reset_index(drop=True)
            is_equal = (first.isna() & second.isna()).to_numpy()
            if first.dtype == second.dtype == float:
                scale = pd.concat([rows[name], known_rows[name]]).std()
                is_equal = is_equal | _differ_by_rounding(
                    first.to_numpy(), second.to_numpy(), scale
                )
            elif first.dtype == second.dtype and first.dtype.kind == "M":
                is_equal = is_equal | ((first - second).abs() < pd.Timedelta(1, "s")).to_numpy()
            else:
                is_equal = is_equal | (first.astype("str") == second.astype("str")).to_numpy()
            row_indices = row_indices[is_equal]
            known_indices = known_indices[is_equal]
    return row_indices, known_indices


def _differ_by_rounding(first: np.ndarray, second: np.ndarray, scale: float) -> np.ndarray:
    distances = np.abs(first - second)
    is_rounded = np.zeros(len(first), bool)
    for decimals in range(_MAX_DECIMALS + 1):
        is_representable = (first.round(decimals) == first) | (second.round(decimals) == second)
        is_rounded |= is_representable & (distances <= 0.501 * 10.0**-decimals)
    is_close = np.isclose(first, second, rtol=2e-7, atol=0)
    return is_close | (is_rounded & (distances <= _MAX_ROUNDING * scale))
