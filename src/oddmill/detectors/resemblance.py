"""The ratio of a row's distance to the normal rows to its distance to the known anomalies."""

import torch
from torch import Tensor, nn

from oddmill.detectors.base import Detector
from oddmill.detectors.search import KNeighborsSearch, sample_rows


class Resemblance(Detector):
    """Stores up to `max_rows` rows of each class."""

    needs_labels = True

    def __init__(self, max_rows: int = 1_024, seed: int = 0) -> None:
        self.max_rows = max_rows
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return 0.03 + width * 2e-4

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        anomalous_rows = sample_rows(anomalies, self.max_rows // 2, self.seed)
        normal_search = KNeighborsSearch(sample_rows(x, self.max_rows, self.seed), 5, exact=False)
        # The search skips one exact match. Stored twice, an anomaly is still its own neighbour.
        return _DistanceRatio(
            normal_search, KNeighborsSearch(torch.cat([anomalous_rows, anomalous_rows]), 3)
        )


class _DistanceRatio(nn.Module):
    def __init__(self, normal_search: KNeighborsSearch, anomaly_search: KNeighborsSearch) -> None:
        super().__init__()
        self.normal_search = normal_search
        self.anomaly_search = anomaly_search

    def forward(self, x: Tensor) -> Tensor:
        return (
            (self.normal_search(x)[0].mean(1) + 0.05) / (self.anomaly_search(x)[0].mean(1) + 0.05)
        ).log()
