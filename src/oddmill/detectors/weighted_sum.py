"""The weighted sum by which every ensemble combines its members' scores."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor, nn


def compute_weighted_sum[T: (Tensor, np.ndarray)](terms: Iterable[tuple[T, float]]) -> T:
    """Add one or more (scores, weight) `terms` from left to right.

    The fixed order gives the same rounding in NumPy, torch and ONNX. A weight of 1 adds no
    operation to an exported graph, so the result of one such term is its own array.
    """
    first, *others = (scores if weight == 1 else weight * scores for scores, weight in terms)
    return sum(others, first)


class WeightedSum(nn.Module):
    """(n, d) -> (n,): the sum of the scores of `members`, multiplied by `weights`."""

    def __init__(self, members: list[nn.Module], weights: list[float]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.weights = weights

    def forward(self, x: Tensor) -> Tensor:
        return compute_weighted_sum(
            (member(x), weight) for member, weight in zip(self.members, self.weights, strict=True)
        )
