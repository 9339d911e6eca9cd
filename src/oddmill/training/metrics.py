"""AUROC, and bootstrap bounds on the difference between two scorers."""

from dataclasses import dataclass

import numpy as np

from oddmill.training.difference import AurocDifference

_RESAMPLE_COUNT = 400


@dataclass(frozen=True)
class ClassScores:
    """One scorer's scores on rows presumed normal, and on labelled or synthetic anomalies."""

    normal: np.ndarray
    anomalous: np.ndarray


def compute_auroc(scores: ClassScores) -> float:
    """Return the probability that an anomaly scores above a normal row. A tie counts half."""
    unit_weights = [np.ones((1, len(values))) for values in (scores.normal, scores.anomalous)]
    return float(_compute_weighted_auroc(scores, *unit_weights)[0])


def _compute_weighted_auroc(
    scores: ClassScores, normal_weights: np.ndarray, anomalous_weights: np.ndarray
) -> np.ndarray:
    """Return one AUROC per row of the two weight matrices."""
    order = np.argsort(scores.normal)
    cumulative_weights = np.pad(normal_weights[:, order].cumsum(axis=1), [(0, 0), (1, 0)])
    left = scores.normal[order].searchsorted(scores.anomalous, "left")
    right = scores.normal[order].searchsorted(scores.anomalous, "right")
    wins = (anomalous_weights * (cumulative_weights[:, left] + cumulative_weights[:, right])).sum(
        axis=1
    ) / 2
    return wins / np.maximum(cumulative_weights[:, -1] * anomalous_weights.sum(axis=1), 1)


def bootstrap_auroc_difference(
    first: ClassScores, second: ClassScores, groups: ClassScores, confidence: float, seed: int
) -> AurocDifference:
    """Return AUROC(`first`) - AUROC(`second`), with paired bootstrap bounds at `confidence`.

    `groups` holds the group of each row, and the rows of one group are resampled together. Groups
    with anomalies, with normal rows, and with both are separate strata.
    """
    rng = np.random.default_rng(seed)
    group_names, codes = np.unique(
        np.concatenate([groups.normal, groups.anomalous]), return_inverse=True
    )
    normal_codes, anomalous_codes = np.split(codes, [len(groups.normal)])
    strata = np.isin(np.arange(len(group_names)), normal_codes) + 2 * np.isin(
        np.arange(len(group_names)), anomalous_codes
    )
    counts = np.zeros((_RESAMPLE_COUNT, len(group_names)), np.float32)
    for stratum in np.unique(strata):
        size = int((strata == stratum).sum())
        counts[:, strata == stratum] = rng.multinomial(
            size, np.full(size, 1 / size), _RESAMPLE_COUNT
        )
    weights = counts[:, normal_codes], counts[:, anomalous_codes]
    differences = _compute_weighted_auroc(first, *weights) - _compute_weighted_auroc(
        second, *weights
    )
    low, high = np.quantile(differences, [1 - confidence, confidence])
    return AurocDifference(
        value=compute_auroc(first) - compute_auroc(second), low=float(low), high=float(high)
    )
