"""Detects small clusters of training rows that violate a relation between columns."""

import numpy as np
import torch

from oddmill.detectors.mahalanobis import ShrunkMahalanobis
from oddmill.encoders.estimator import run_in_chunks
from oddmill.encoders.scaling import TailCompressor
from oddmill.training.calibration_outliers import count_separated_scores
from oddmill.training.contamination import score_wide_neighborhood

_MAX_CLUSTER_SHARE = 0.05
_INNER_SHARE = 0.9


def find_clusters(x: np.ndarray, seed: int) -> np.ndarray:
    """Return a mask of the rows of `x` beyond a clear score gap whose values are all in range.

    `detect_contamination` misses such recurring anomalies. In training they would be each other's
    neighbours.

    Binary and nearly constant columns are ignored, because a rare indicator always causes a gap.
    """
    is_multivalued = ((x > x.min(0)) & (x < x.max(0))).any(0)
    x = x[:, is_multivalued & ((x == np.median(x, 0)).mean(0) < _INNER_SHARE)]
    is_outlying = np.zeros(len(x), bool)
    if not x.size:
        return is_outlying
    for scores in (score_wide_neighborhood(x, seed), _compute_robust_distance(x)):
        order = np.argsort(-scores, kind="stable")
        is_outlying[
            order[: count_separated_scores(scores[order].astype(float), _MAX_CLUSTER_SHARE)]
        ] = True
    other_rows = x[~is_outlying]
    return is_outlying & ((x >= other_rows.min(0)) & (x <= other_rows.max(0))).all(1)


def _compute_robust_distance(x: np.ndarray) -> np.ndarray:
    """Return Mahalanobis scores under the covariance of the innermost 90% of the rows.

    A cluster would inflate the covariance of all rows.
    """
    rows = torch.tensor(x)
    rows = TailCompressor(rows)(rows)
    initial_scores = ShrunkMahalanobis().fit(rows.numpy()).anomaly_score(rows.numpy())
    inner_rows = rows.numpy()[initial_scores <= np.quantile(initial_scores, _INNER_SHARE)]
    if (inner_rows == inner_rows[0]).all():
        return initial_scores
    return run_in_chunks(ShrunkMahalanobis().fit(inner_rows).within_range_, rows).numpy()
