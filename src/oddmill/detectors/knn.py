"""Mean distance to the nearest training rows."""

from torch import Tensor, nn

from oddmill.detectors.base import Detector
from oddmill.detectors.search import KNeighborsSearch, estimate_search_cost, sample_rows


class NearestNeighbours(Detector):
    """Scores a row by its mean distance to the `k` nearest training rows.

    The model contains up to `max_rows` training rows, and is as confidential as they are. `exact`
    is passed to `KNeighborsSearch`.
    """

    def __init__(
        self, k: int = 5, max_rows: int = 4_096, exact: bool = True, seed: int = 0
    ) -> None:
        self.k = k
        self.max_rows = max_rows
        self.exact = exact
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return estimate_search_cost(min(row_count, self.max_rows), width)

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        return _MeanDistance(
            KNeighborsSearch(sample_rows(x, self.max_rows, self.seed), self.k, self.exact)
        )


class _MeanDistance(nn.Module):
    def __init__(self, search: KNeighborsSearch) -> None:
        super().__init__()
        self.search = search

    def forward(self, x: Tensor) -> Tensor:
        return (self.search(x)[0].mean(1) + 0.01).log()
