"""Sliding windows: each row with the rows that precede it in its series."""

from collections.abc import Callable

import numpy as np

WINDOW_LENGTH = 32
MAX_GAP_STEPS = 10
PADDING_VALUE = -1

_MAX_PAIRS = 100_000
_MIN_PAIRS = 20
_MIN_CORRELATION = 0.2
_MIN_Z_SCORE = 4.5


class SlidingWindows:
    """The windows of N rows in any order, which are built on demand.

    `times` and `series` have shape (N,), `step` is the nominal time between rows, and `length` is
    the window length W. Rows with equal times keep their order. A gap of more than `MAX_GAP_STEPS`
    steps starts a new segment, and a row without a time is a segment by itself.
    """

    def __init__(
        self, times: np.ndarray, series: np.ndarray, step: float, length: int = WINDOW_LENGTH
    ) -> None:
        if not 0 < step < np.inf:
            raise ValueError(f"step must be a positive finite number, got {step}")
        self.length = length
        self._order, intervals = _sort_rows(times, series)
        self._series = series[self._order]
        self._has_time = np.isfinite(times[self._order])
        has_predecessor = intervals <= MAX_GAP_STEPS * step
        self._elapsed = np.where(has_predecessor, intervals / step, 0).astype(np.float32)
        positions = np.arange(len(times))
        self._segment_starts = np.maximum.accumulate(np.where(has_predecessor, 0, positions))
        self._sorted_positions = np.empty_like(positions)
        self._sorted_positions[self._order] = positions

    def __len__(self) -> int:
        return len(self._order)

    def get_row_indices(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the row indices in the windows of `rows`, (n, W), newest last, padded with -1."""
        positions, is_present = self._get_window_positions(rows)
        return np.where(is_present, self._order[positions], PADDING_VALUE)

    def get_elapsed_steps(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the steps since the previous row, (n, W): 0 for the first, -1 for padding."""
        positions, is_present = self._get_window_positions(rows)
        elapsed = self._elapsed[positions]
        # The window must not depend on earlier rows, or a stream would need one more row of state.
        elapsed[:, 0] = 0
        return np.where(is_present, elapsed, np.float32(PADDING_VALUE))

    def gather_inputs(
        self,
        get_features: Callable[[np.ndarray], np.ndarray],
        rows: np.ndarray | slice = slice(None),
    ) -> np.ndarray:
        """Return the estimator input of `rows`, (n, W, d + 1), with elapsed steps last.

        `get_features` maps row indices to their d features.
        """
        unique_rows, inverse = np.unique(self.get_row_indices(rows), return_inverse=True)
        inputs = np.concatenate(
            [get_features(unique_rows)[inverse], self.get_elapsed_steps(rows)[..., None]],
            2,
            dtype=np.float32,
        )
        inputs[inputs[..., -1] < 0, :-1] = 0
        return inputs

    def get_neighbor_mask(self, rows: np.ndarray, gap: int) -> np.ndarray:
        """Return a mask of the rows within `gap` steps of any of `rows`, including those."""
        positions = self._sorted_positions[rows]
        edges = np.zeros(len(self) + 1, int)
        end = self._segment_starts.searchsorted(self._segment_starts[positions], side="right")
        np.add.at(edges, np.maximum(positions - gap, self._segment_starts[positions]), 1)
        np.add.at(edges, np.minimum(positions + gap + 1, end), -1)
        return (edges.cumsum() > 0)[self._sorted_positions]

    def get_state_rows(self) -> np.ndarray:
        """Return the sorted rows that later windows can include, which are a stream's state."""
        positions = np.flatnonzero(self._has_time)
        series = self._series[positions]
        last = positions[series.searchsorted(series, side="right") - 1]
        return self._order[
            positions[
                (positions >= self._segment_starts[last]) & (last - positions < self.length - 1)
            ]
        ]

    def _get_window_positions(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        newest = self._sorted_positions[rows]
        positions = newest[:, None] + np.arange(1 - self.length, 1)
        return positions.clip(0), positions >= self._segment_starts[newest, None]


def compute_median_step(times: np.ndarray, series: np.ndarray) -> float:
    """Return the median positive interval of `times` within `series`, or 1 if there is none."""
    intervals = _sort_rows(times, series)[1]
    intervals = intervals[(intervals > 0) & (intervals < np.inf)]
    return float(np.quantile(intervals, 0.5, method="lower")) if len(intervals) else 1.0


def detect_autocorrelation(
    times: np.ndarray, series: np.ndarray, numeric_columns: dict[str, np.ndarray]
) -> tuple[bool, str]:
    """Return whether any of `numeric_columns` is autocorrelated, and the reason as text.

    Ranks are centred within each of `series`, since a difference in level is no autocorrelation.
    """
    # Rows of one instant may be listed in order of their values, which says nothing about time.
    shuffled = np.random.default_rng(0).permutation(len(times))
    order, intervals = _sort_rows(times[shuffled], series[shuffled])
    order = shuffled[order]
    has_predecessor = (intervals > 0) & (
        intervals <= MAX_GAP_STEPS * compute_median_step(times, series)
    )
    end = int(np.cumsum(has_predecessor).searchsorted(_MAX_PAIRS))
    order = order[:end]
    has_predecessor = has_predecessor[:end]
    if has_predecessor.sum() < _MIN_PAIRS:
        return False, f"only {has_predecessor.sum()} rows follow another row of their series"
    series_ids = np.unique(series[order], return_inverse=True)[1]
    correlations = {
        name: _compute_autocorrelation(column[order], series_ids, has_predecessor)
        for name, column in numeric_columns.items()
    }
    significant = {
        name: value for name, value in correlations.items() if abs(value) >= _MIN_CORRELATION
    }
    if not significant:
        return False, "no column of numbers clearly depends on its earlier values"
    name = max(significant, key=lambda name: abs(significant[name]))
    suffix = (
        f", as do {len(significant) - 1} more of the {len(correlations)} columns"
        if len(significant) > 1
        else ""
    )
    return (
        True,
        f"{name!r} depends on its earlier values (correlation {significant[name]:.2f}){suffix}",
    )


def _sort_rows(times: np.ndarray, series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order by series and time, and the intervals: infinite at a series' start."""
    times = np.where(np.isfinite(times), times, np.nan)
    order = np.lexsort([times, series])
    intervals = np.diff(times[order], prepend=np.nan)
    intervals[1:][series[order[1:]] != series[order[:-1]]] = np.nan
    return order, np.where(np.isnan(intervals), np.inf, intervals)


def _compute_autocorrelation(
    column: np.ndarray, series_ids: np.ndarray, has_predecessor: np.ndarray
) -> float:
    """Return the strongest rank correlation at lag 1 or 2, or 0 if neither is significant."""
    is_present = np.isfinite(column)
    _, level, counts = np.unique(column[is_present], return_inverse=True, return_counts=True)
    ranks = np.zeros(len(column))
    ranks[is_present] = (counts.cumsum() - counts / 2)[level]
    sizes = np.bincount(series_ids, is_present)[series_ids]
    centred = (ranks - np.bincount(series_ids, ranks)[series_ids] / sizes.clip(1)) * is_present
    variances = np.bincount(series_ids, centred**2)[series_ids] / sizes.clip(1)
    best = 0.0
    has_lagged_row = has_predecessor
    # A cycle of four steps shows nothing at a lag of one.
    for lag in (1, 2):
        indices = np.flatnonzero(has_lagged_row & is_present & np.roll(is_present, lag))
        # Subtracting a short series' mean makes its rows anticorrelated, by a known amount.
        products = centred[indices] * centred[indices - lag] + variances[indices] / (
            sizes[indices] - 1
        )
        if products.sum() ** 2 > _MIN_Z_SCORE**2 * (products**2).sum():
            correlation = np.clip(products.sum() / variances[indices].sum(), -1, 1)
            best = max(best, float(correlation), key=abs)
        has_lagged_row = has_lagged_row & np.roll(has_lagged_row, 1)
    return best
