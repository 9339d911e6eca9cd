"""Simplified local outlier factor: a row's k-NN distance divided by its neighbours' mean."""

from torch import Tensor, nn

from oddmill.detectors.base import Detector
from oddmill.detectors.search import KNeighborsSearch, estimate_search_cost, sample_rows


class LocalOutlierFactor(Detector):
    """Detects a row near a dense cluster, which plain distance ranks below any sparse region."""

    range_exponent = 0.5
    compresses_tails = True

    def __init__(self, k: int = 10, max_rows: int = 4_096, seed: int = 0) -> None:
        self.k = k
        self.max_rows = max_rows
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return estimate_search_cost(min(row_count, self.max_rows), width)

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        rows = sample_rows(x, self.max_rows, self.seed)
        return _DensityRatio(KNeighborsSearch(rows, self.k, exact=False), rows)


class _DensityRatio(nn.Module):
    """`neighbor_distances` holds the mean k-NN distance of each stored row."""

    neighbor_distances: Tensor

    def __init__(self, search: KNeighborsSearch, rows: Tensor) -> None:
        super().__init__()
        self.search = search
        self.register_buffer("neighbor_distances", search.search_in_chunks(rows)[0].mean(1))
        # Keeps the ratio finite near duplicate rows.
        self.floor = 0.1 * self.neighbor_distances.mean().item() + 1e-3

    def forward(self, x: Tensor) -> Tensor:
        distances, indices = self.search(x)
        return (
            (distances.mean(1) + self.floor)
            / (self.neighbor_distances[indices].mean(1) + self.floor)
        ).log()
