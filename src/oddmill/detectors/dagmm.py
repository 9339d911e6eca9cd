"""DAGMM (Zong et al. 2018): an autoencoder and a mixture over its code, trained jointly."""

import torch
from torch import Tensor, nn

from oddmill.detectors.base import Detector
from oddmill.detectors.mixture import MixtureEnergy, compute_log_densities, compute_weighted_moments
from oddmill.encoders.training import Network, mlp

RIDGE = 1e-3


def compute_dagmm_loss(x: Tensor, reconstruction: Tensor, z: Tensor, memberships: Tensor) -> Tensor:
    """Return the reconstruction error plus the energy and the singularity penalty.

    `x` and `reconstruction` are (n, d), `z` is (n, p), and `memberships` is (n, k).
    """
    weights, means, covariances = _estimate_mixture(z, memberships)
    energy = -compute_log_densities(z, weights, means, covariances).logsumexp(1)
    singularity_penalty = (1 / covariances.diagonal(dim1=1, dim2=2)).sum()
    return (
        (x - reconstruction).square().sum(1).mean()
        + 0.1 * energy.mean()
        + 0.005 * singularity_penalty
    )


def _estimate_mixture(z: Tensor, memberships: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    weights, means, covariances = compute_weighted_moments(z, memberships)
    return weights, means, covariances + RIDGE * torch.eye(z.shape[1], device=z.device)


class DAGMM(Detector):
    """Scores a row by its energy under the mixture. Accuracy varies widely between seeds."""

    def __init__(
        self,
        size: int = 2,
        hidden: int = 32,
        components: int = 4,
        steps: int = 300,
        batch_size: int = 256,
        learning_rate: float = 5e-3,
        seed: int = 0,
    ) -> None:
        self.size = size
        self.hidden = hidden
        self.components = components
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return self.steps * (1.5e-3 + width * 3e-6)

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        network = self.trained(lambda: _CompressionNetwork(x.shape[1], self), x)
        z = network(x)
        mixture = _estimate_mixture(z.double(), network.estimate(z).softmax(1).double())
        return nn.Sequential(network, MixtureEnergy(*mixture))


class _CompressionNetwork(Network):
    def __init__(self, width: int, detector: DAGMM) -> None:
        super().__init__()
        self.encode = mlp(width, detector.hidden, detector.size, activation=nn.Tanh)
        self.decode = mlp(detector.size, detector.hidden, width, activation=nn.Tanh)
        self.estimate = mlp(detector.size + 2, 10, detector.components, activation=nn.Tanh)

    def compress(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reconstruction, and z: the code, the relative error and the cosine."""
        code = self.encode(x)
        reconstruction = self.decode(code)
        norm = _compute_norm(x)
        cosine = (x * reconstruction).sum(1) / (norm * _compute_norm(reconstruction))
        return reconstruction, torch.cat(
            [code, torch.stack([_compute_norm(x - reconstruction) / norm, cosine], 1)], 1
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.compress(x)[1]

    def loss(self, batch: Tensor) -> Tensor:
        reconstruction, z = self.compress(batch)
        return compute_dagmm_loss(batch, reconstruction, z, self.estimate(z).softmax(1))


def _compute_norm(x: Tensor) -> Tensor:
    return (x.square().sum(1) + 1e-4).sqrt()
