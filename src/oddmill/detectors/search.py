"""Nearest-neighbour search as matrix products, for the detectors that need it."""

import math

import torch
from torch import Tensor, nn

from oddmill.encoders.estimator import split_into_chunks

_GROUP_SIZE = 16
_SHARD_COUNT = 16
_ROUNDING_ERROR = 3e-5


def sample_rows(x: Tensor, max_rows: int, seed: int) -> Tensor:
    """Return at most `max_rows` rows of `x`, in a random order that `seed` determines."""
    return x[torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:max_rows]]


def zero_rounding_error(differences: Tensor) -> Tensor:
    """Set the `differences` that are only rounding error to exactly zero.

    That error differs between torch and ONNX Runtime. If most rows are duplicates, the scores have
    almost no spread, and dividing by the spread would amplify the discrepancy.
    """
    return differences * (differences.abs() > _ROUNDING_ERROR)


def estimate_search_cost(row_count: int, width: int) -> float:
    """Return the estimated seconds to fit and evaluate a search over `row_count` stored rows."""
    return 0.02 + (row_count + 1_000) * (1e-5 + width * 1e-7)


class KNeighborsSearch(nn.Module):
    """Finds the `k` nearest of the stored `rows`.

    One exact match of the query is skipped, so that a training row is not its own neighbour.

    Unless `exact` is set, the rows are partitioned into 16 shards, and only the nearest row of each
    shard is a candidate. That halves the time. The first result is always exact, and the tenth is
    typically the fifteenth nearest row.
    """

    rows: Tensor
    weights: Tensor
    members: Tensor
    starts: Tensor

    def __init__(self, rows: Tensor, k: int, exact: bool = True) -> None:
        super().__init__()
        self.k = min(k, len(rows) - 1)
        self.is_sharded = (
            not exact and self.k < _SHARD_COUNT and len(rows) >= _GROUP_SIZE * _SHARD_COUNT
        )
        is_grouped = self.is_sharded or len(rows) >= 4 * _GROUP_SIZE * (self.k + 1)
        group_multiple = _SHARD_COUNT if self.is_sharded else 1
        self.group_count = (
            math.ceil(len(rows) / (_GROUP_SIZE * group_multiple)) * group_multiple
            if is_grouped
            else 0
        )
        padding = self.group_count * _GROUP_SIZE - len(rows) if is_grouped else 0
        padded = torch.cat([rows, rows.new_zeros(padding, rows.shape[1])])
        norms = torch.cat([rows.square().sum(1), torch.full((padding,), 1e30)])
        members = (
            torch.arange(self.group_count * _GROUP_SIZE).reshape(_GROUP_SIZE, self.group_count).T
        )
        self.register_buffer("rows", padded)
        self.register_buffer("weights", torch.cat([-2 * padded.T, norms[None]]))
        self.register_buffer("members", members.contiguous())
        self.register_buffer(
            "starts", torch.arange(_SHARD_COUNT) * (self.group_count // _SHARD_COUNT)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(n, d) -> distances (n, k) in ascending order, and row indices (n, k)."""
        indices = self._select_candidates(nn.functional.pad(x, (0, 1), value=1.0) @ self.weights)
        # The product above loses small distances in float32, so they are recomputed.
        # With the queries on the inner axis, ONNX Runtime subtracts three times as fast.
        squared_distances = (self.rows[indices.T] - x).square().sum(2).T
        squared_distances, order = squared_distances.topk(self.k + 1, largest=False)
        distances = zero_rounding_error(squared_distances.sqrt())
        ranks = torch.arange(self.k) + (distances[:, :1] == 0).long()
        return distances.gather(1, ranks), indices.gather(1, order.gather(1, ranks))

    def _select_candidates(self, approximate_distances: Tensor) -> Tensor:
        """Return the indices of the rows to which exact distances are computed.

        The nearest rows lie in the groups with the lowest minima, and a minimum per group costs far
        less than a partial sort of all distances.
        """
        if not self.group_count:
            return approximate_distances.topk(self.k + 1, largest=False).indices
        if self.is_sharded and self.group_count == _SHARD_COUNT:
            return self.starts + _SHARD_COUNT * approximate_distances.reshape(
                -1, _GROUP_SIZE, _SHARD_COUNT
            ).argmin(1)
        group_minima = approximate_distances.reshape(-1, _GROUP_SIZE, self.group_count).amin(1)
        if self.is_sharded:
            group = (
                group_minima.reshape(-1, _SHARD_COUNT, self.group_count // _SHARD_COUNT).argmin(2)
                + self.starts
            )
            group_distances = approximate_distances.gather(
                1, self.members[group].flatten(1)
            ).reshape(-1, _SHARD_COUNT, _GROUP_SIZE)
            return group + self.group_count * group_distances.argmin(2)
        candidates = self.members[group_minima.topk(self.k + 1, largest=False).indices].flatten(1)
        return candidates.gather(
            1, approximate_distances.gather(1, candidates).topk(self.k + 1, largest=False).indices
        )

    def search_in_chunks(self, x: Tensor) -> list[Tensor]:
        """Return the result of `forward`, computed in chunks that fit in the CPU cache."""
        return [torch.cat(parts) for parts in zip(*map(self, split_into_chunks(x)), strict=True)]
