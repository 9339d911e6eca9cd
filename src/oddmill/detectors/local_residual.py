"""The distance and the direction of a row's offset from its nearest neighbours."""

import torch
from torch import Tensor, nn

from oddmill.detectors.base import Detector, estimate_location_and_scale
from oddmill.detectors.search import (
    KNeighborsSearch,
    estimate_search_cost,
    sample_rows,
    zero_rounding_error,
)
from oddmill.detectors.whitening import Mahalanobis, compute_log_distance


class LocalResidual(Detector):
    """The sum of two scores from one neighbour search.

    One is the distance to the three nearest rows. The other is the whitened offset from the mean of
    the `k` nearest, which detects a small change in a column that the other columns predict well.
    """

    range_exponent = 0.5
    compresses_tails = True

    def __init__(self, k: int = 10, max_rows: int = 4_096, seed: int = 0) -> None:
        self.k = k
        self.max_rows = max_rows
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return estimate_search_cost(min(row_count, self.max_rows), width)

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        return _ResidualScore(
            KNeighborsSearch(sample_rows(x, self.max_rows, self.seed), self.k, exact=False), x
        )


class _ResidualScore(nn.Module):
    def __init__(self, search: KNeighborsSearch, x: Tensor) -> None:
        super().__init__()
        self.search = search
        x = sample_rows(x, 3_072, 1)
        distances, indices = search.search_in_chunks(x)
        offsets = x - nn.functional.embedding_bag(indices, search.rows, mode="mean")
        offsets = zero_rounding_error(offsets)
        self.whitened = Mahalanobis(offsets, ridge=0.01 * offsets.var(0).mean().item() + 1e-6)
        leave_one_out_scores = compute_log_distance(
            self.whitened.compute_leave_one_out(self.whitened(offsets))
        )
        self.distance_spread = estimate_location_and_scale(
            _compute_log_neighbor_distance(distances)
        )[1]
        self.offset_spread = estimate_location_and_scale(leave_one_out_scores)[1]

    def forward(self, x: Tensor) -> Tensor:
        distances, indices = self.search(x)
        offsets = zero_rounding_error(x - self.search.rows[indices].mean(1))
        offset_score = compute_log_distance(self.whitened(offsets))
        return (
            _compute_log_neighbor_distance(distances) / self.distance_spread
            + offset_score / self.offset_spread
        )


def _compute_log_neighbor_distance(distances: Tensor) -> Tensor:
    return torch.log(distances[:, :3].mean(1) + 0.01)
