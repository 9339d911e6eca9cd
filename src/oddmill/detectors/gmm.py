"""Negative log likelihood under a Gaussian mixture with full covariances."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.detectors.base import Detector
from oddmill.detectors.mixture import MixtureEnergy, compute_log_densities, compute_weighted_moments
from oddmill.detectors.search import sample_rows
from oddmill.encoders.devices import use_seed

_MAX_AXES = 32
_MAX_ROWS = 4_096


class GaussianMixture(Detector):
    """Fitted by k-means and EM.

    Few rows reduce the number of `components`. Wide data is projected onto its 32 leading axes.
    """

    def __init__(
        self, components: int = 5, ridge: float = 0.01, iterations: int = 12, seed: int = 0
    ) -> None:
        self.components = components
        self.ridge = ridge
        self.iterations = iterations
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return 0.02 + min(row_count, _MAX_ROWS) * (2e-5 + width * 1e-8)

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        x = sample_rows(x, _MAX_ROWS, self.seed)
        projection: nn.Module = nn.Identity()
        if x.shape[1] > _MAX_AXES:
            with use_seed(self.seed):
                axes = torch.svd_lowrank(x, min(_MAX_AXES, len(x)))[2]
                projection = nn.Linear(axes.shape[0], axes.shape[1], bias=False).requires_grad_(
                    False
                )
            projection.weight.copy_(axes.T)
            x = projection(x)
        row_count, width = x.shape
        means = sample_rows(
            x, max(1, min(self.components, row_count // (4 * width + 10))), self.seed
        )
        for _ in range(5):
            memberships = functional.one_hot(torch.cdist(x, means).argmin(1), len(means)).float()
            means = memberships.T @ x / (memberships.sum(0)[:, None] + 1e-6)
        global_covariance = x.T @ x / row_count
        for _ in range(self.iterations):
            weights, means, covariances = compute_weighted_moments(x, memberships)
            # A prior of two pseudo-rows with the global covariance keeps a small component from
            # collapsing onto its members.
            component_sizes = row_count * weights[:, None, None]
            covariances = (component_sizes * covariances + 2 * global_covariance) / (
                component_sizes + 2
            )
            covariances += self.ridge * torch.eye(width)
            memberships = compute_log_densities(x, weights, means, covariances).softmax(1)
        return nn.Sequential(projection, MixtureEnergy(weights, means, covariances))
