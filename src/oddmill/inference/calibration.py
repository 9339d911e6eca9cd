"""Conformal p-values, which rank a score among those of rows that were not trained on."""

from functools import cached_property
from typing import Literal

import numpy as np

from oddmill.base_model import FrozenModel

# Equal rows can differ in the last bits of their scores, and a tie must not raise an alarm.
_TIE_TOLERANCE = 1e-4


class Calibration(FrozenModel):
    """The ascending calibration `scores`, and those that were `removed` as likely anomalies."""

    scores: list[float]
    removed: list[float] = []
    method: Literal["held-out", "cross-fit"] = "held-out"

    @cached_property
    def _upper_bounds(self) -> np.ndarray:
        scores = np.array(self.scores)
        return scores + _TIE_TOLERANCE * (1 + np.abs(scores))

    @cached_property
    def all_scores(self) -> np.ndarray:
        """`scores` and `removed`, which together are an untrimmed sample."""
        return np.array(self.scores + self.removed)

    def compute_p_values(self, scores: np.ndarray) -> np.ndarray:
        """Return (1 + the count of calibration scores at or above it) / (n + 1) for each score."""
        count = len(self._upper_bounds)
        return (count + 1 - self._upper_bounds.searchsorted(scores)) / (count + 1)

    def compute_threshold(self, rate: float) -> float:
        """Return the score above which the p-value is at most `rate`, an achievable rate."""
        return float(self._upper_bounds[-max(int(rate * (len(self._upper_bounds) + 1) + 1e-9), 1)])

    def get_achievable_rate(self, rate: float) -> float:
        """Return `rate`, or the smallest possible p-value, 1 / (n + 1), if that is larger."""
        return max(rate, 1 / (len(self.scores) + 1))
