"""Measures how far the calibration scores of the newest batches lie above those of all batches.

After drift, new rows resemble the newest batches. A threshold from all history would be too low.
"""

import numpy as np
from scipy.stats import mannwhitneyu

_WINDOW_ROWS = 1_000
_MIN_ROWS = 100
_SIGNIFICANCE_LEVEL = 1e-3
# Near the threshold, but low enough to be stable in `_WINDOW_ROWS` rows.
_QUANTILES = (0.9, 0.95, 0.97)


def estimate_score_increase(scores: np.ndarray, batch_indices: np.ndarray) -> float:
    """Return the offset to add to all calibration scores, which is 0 without evidence of drift.

    Args:
        scores: Scores of independent normal rows, of shape (n,).
        batch_indices: The batch of each row, in order of arrival.
    """
    if len(scores) < 2 * _MIN_ROWS:
        return 0.0
    is_recent = batch_indices >= np.sort(batch_indices)[-min(_WINDOW_ROWS, len(scores) // 2)]
    if (~is_recent).sum() < _MIN_ROWS:
        return 0.0
    result = mannwhitneyu(scores[is_recent], scores[~is_recent], alternative="greater")
    if result.pvalue > _SIGNIFICANCE_LEVEL:
        return 0.0
    increases = np.quantile(scores[is_recent], _QUANTILES) - np.quantile(scores, _QUANTILES)
    return max(float(increases.mean()), 0.0)
