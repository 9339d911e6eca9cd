"""Keeps the rows of recurring patterns near the top of the ranking, below the alarm threshold."""

import numpy as np
import torch
from torch import Tensor, nn

from oddmill.detectors.knn import NearestNeighbours
from oddmill.encoders.estimator import run_in_chunks

_MAX_FIT_ROWS = 2_048
_FLOOR_QUANTILE = 0.985
# The fraction of a score's distance below the floor that remains, so that raised rows do not tie.
_NEGATIVE_SLOPE = 0.05


class PatternFloor(nn.Module):
    """(n, d) -> (n,): the score of `ensemble`, raised to a floor for rows far from the majority.

    A recurring pattern is learned as normal, but may be an unlabelled anomaly.

    Args:
        ensemble: Fitted to rows that include the patterns.
        majority: The training rows outside the patterns and the contamination mask.
        x: All training rows, whose scores set the floor.
        seed: For sampling `majority`.
    """

    def __init__(self, ensemble: nn.Module, majority: np.ndarray, x: Tensor, seed: int) -> None:
        super().__init__()
        detector = NearestNeighbours(k=3, max_rows=512, exact=False, seed=seed).fit(majority)
        self.ensemble = ensemble
        self.distance = detector.module_
        self.near_distance, self.far_distance = np.quantile(
            detector.training_scores_, [0.98, 0.999]
        ).tolist()
        scores = run_in_chunks(ensemble, x[:: len(x) // _MAX_FIT_ROWS + 1])
        self.floor = scores.quantile(_FLOOR_QUANTILE).item()

    def forward(self, x: Tensor) -> Tensor:
        score = self.ensemble(x)
        weight = (self.distance(x) - self.near_distance) / max(
            self.far_distance - self.near_distance, 0.1
        )
        return (
            score
            + (1 - _NEGATIVE_SLOPE) * torch.clamp(weight, 0.0, 1.0) * (self.floor - score).relu()
        )
