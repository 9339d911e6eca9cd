"""Detects the training rows that are most likely to be unlabelled anomalies."""

import math

import numpy as np
import torch
from scipy.stats import rankdata

from oddmill.detectors.isolation_forest import IsolationForest
from oddmill.detectors.knn import NearestNeighbours

CONTAMINATION_SHARE = 0.07


def detect_contamination(x: np.ndarray, is_unlabelled: np.ndarray, seed: int) -> np.ndarray:
    """Return a mask of the rows of `x` to exclude from training, a subset of `is_unlabelled`.

    They have the highest rank sum under three scores. Each score is coarse enough that the rows of
    an anomalous cluster do not mask each other.
    """
    if not is_unlabelled.any() or (x == x[0]).all():
        return np.zeros(len(x), bool)
    isolation_scores = IsolationForest(trees=64, seed=seed).fit(x).anomaly_score(x)
    component_scores = [
        score_wide_neighborhood(x, seed),
        isolation_scores,
        _score_tail_probability(x),
    ]
    scores = np.sum([rankdata(component) for component in component_scores], axis=0)
    sorted_scores = np.sort(scores[is_unlabelled])[::-1]
    threshold = sorted_scores[
        min(math.ceil(CONTAMINATION_SHARE * len(sorted_scores)), len(sorted_scores) - 1)
    ]
    # The comparison is strict, so that duplicate rows are all excluded or all retained.
    mask = is_unlabelled & (scores > threshold)
    remaining_rows = x[~mask]
    return mask if (remaining_rows != remaining_rows[0]).any() else np.zeros(len(x), bool)


def score_wide_neighborhood(x: np.ndarray, seed: int) -> np.ndarray:
    """Score each row of `x` by its mean distance to the nearest tenth of the rows."""
    stored_count = min(len(x), 400)
    detector = NearestNeighbours(k=max(stored_count // 10, 3), max_rows=stored_count, seed=seed)
    return detector.fit(x).anomaly_score(x)


def _score_tail_probability(x: np.ndarray) -> np.ndarray:
    """Return the sum over columns of -log(tail count), as in ECOD (Li et al. 2022)."""
    columns = torch.tensor(x).T.contiguous()
    sorted_columns = columns[:, :: math.ceil(len(x) / 4_096)].sort().values.contiguous()
    lower_tail_counts = torch.searchsorted(sorted_columns, columns, right=True)
    upper_tail_counts = sorted_columns.shape[1] - torch.searchsorted(sorted_columns, columns)
    return -(1 + torch.minimum(lower_tail_counts, upper_tail_counts)).log().sum(0).numpy()
