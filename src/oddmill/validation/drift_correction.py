"""Separates a shift of all rows from an incident, which changes only a minority of them."""

from dataclasses import replace

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer

# An incident adds high scores, so these quantiles follow the other rows.
_BULK_QUANTILES = (0.1, 0.2, 0.3, 0.4, 0.5)


def estimate_median_shifts(numbers: np.ndarray, reference_medians: np.ndarray) -> np.ndarray:
    """Return how far the median of each column of `numbers` lies from its reference.

    The estimate is the end of an interval around the median that is nearer to the reference. So
    sampling noise gives exactly zero, also where a discrete column's median would jump a level.
    """
    half_width = np.clip(1.5 / np.sqrt(max(len(numbers), 1)), 0.05, 0.5)
    has_values = ~np.isnan(numbers).all(axis=0)
    shifts = np.zeros(numbers.shape[1])
    if has_values.any():
        offsets = numbers[:, has_values] - reference_medians[has_values]
        low, high = np.nanquantile(offsets, [0.5 - half_width, 0.5 + half_width], axis=0)
        shifts[has_values] = np.clip(0, low, high)
    return shifts


def estimate_column_shifts(scorer: Scorer, values: FeatureBatch) -> np.ndarray:
    """Return the shift of each number column of a table since the training of `scorer`."""
    scalings = scorer.manifest.features.scalings
    medians = np.array([scalings[name].centre for name in values.schema.numeric_columns])
    return estimate_median_shifts(values.numeric_values, medians)


def score_without_column_drift(
    scorer: Scorer, values: FeatureBatch, scores: np.ndarray
) -> np.ndarray:
    """Lower each of the rows' `scores` to what it would be if no column of a table had shifted."""
    if not values.schema.traits.has_independent_rows:
        return scores
    shifts = estimate_column_shifts(scorer, values)
    if not shifts.any():
        return scores
    corrected = replace(values, numeric_values=values.numeric_values - shifts)
    return np.minimum(scores, scorer.score_batch(corrected))


def score_without_drift(scorer: Scorer, values: FeatureBatch, scores: np.ndarray) -> np.ndarray:
    """As `score_without_column_drift`, and subtract any remaining offset common to all scores."""
    scores = score_without_column_drift(scorer, values, scores)
    if not len(scores):
        return scores
    reference = scorer.manifest.calibration.all_scores
    offsets = np.quantile(scores, _BULK_QUANTILES) - np.quantile(reference, _BULK_QUANTILES)
    return scores - max(np.median(offsets), 0)
