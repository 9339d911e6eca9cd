"""Mahalanobis distance under a shrunk covariance."""

import math

from sklearn.covariance import ledoit_wolf_shrinkage
from torch import Tensor, nn

from oddmill.detectors.base import Detector
from oddmill.detectors.search import sample_rows
from oddmill.detectors.whitening import Mahalanobis, compute_log_distance


class ShrunkMahalanobis(Detector):
    """`shrink` is the weight of the identity. By default Ledoit and Wolf's rule (2004) sets it."""

    def __init__(self, shrink: float | None = None) -> None:
        self.shrink = shrink

    def estimate_cost(self, row_count: int, width: int) -> float:
        return 0.01 + width * 1e-4

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        shrink = self.shrink
        if shrink is None:
            sample = sample_rows(x, 4_096, 0)[:, :: math.ceil(x.shape[1] / 256)]
            shrink = float(ledoit_wolf_shrinkage(sample.double().numpy()))
        return _LogDistance(Mahalanobis(x, ridge=max(shrink, 1e-4), shrink=shrink))

    def score_out_of_sample(self, core: nn.Module, x: Tensor) -> Tensor:
        assert isinstance(core, _LogDistance)
        return compute_log_distance(core.distance.compute_leave_one_out(core.distance(x)))


class _LogDistance(nn.Module):
    def __init__(self, distance: Mahalanobis) -> None:
        super().__init__()
        self.distance = distance

    def forward(self, x: Tensor) -> Tensor:
        return compute_log_distance(self.distance(x))
