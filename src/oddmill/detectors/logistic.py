"""Logistic regression of known anomalies against the other rows."""

import warnings

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from oddmill.detectors.base import Detector
from oddmill.detectors.search import sample_rows


class Logistic(Detector):
    """Classes are balanced, and long tails are compressed first. `penalty` is the L2 weight."""

    needs_labels = True

    def __init__(self, penalty: float = 10.0, seed: int = 0) -> None:
        self.penalty = penalty
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return 0.03 + width * 3e-4

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        normal_rows = sample_rows(x, 3_000, self.seed)
        anomalous_rows = sample_rows(anomalies, 3_000, self.seed)
        model = LogisticRegression(alpha=self.penalty, class_weight="balanced", max_iter=100)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(
                _compress_tails(torch.cat([normal_rows, anomalous_rows])).double().numpy(),
                np.repeat([0, 1], [len(normal_rows), len(anomalous_rows)]),
            )
        return _LinearScore(torch.tensor(model.coef_[0], dtype=torch.float32))


def _compress_tails(x: Tensor) -> Tensor:
    return 2 * x.sign() * (1 + x.abs()).log()


class _LinearScore(nn.Module):
    weights: Tensor

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("weights", weights)

    def forward(self, x: Tensor) -> Tensor:
        return _compress_tails(x) @ self.weights
