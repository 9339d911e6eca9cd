"""The density of a Gaussian mixture, for the detectors that fit one."""

import math

import torch
from torch import Tensor, nn


def compute_weighted_moments(x: Tensor, memberships: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights (k,), means (k, d) and covariances (k, d, d) of a mixture.

    `x` is (n, d), and `memberships` is (n, k).
    """
    counts = memberships.sum(0) + 1e-6
    means = memberships.T @ x / counts[:, None]
    offsets = x - means[:, None]
    covariances = (offsets * memberships.T[:, :, None]).mT @ offsets / counts[:, None, None]
    return counts / len(x), means, covariances


def compute_log_densities(x: Tensor, weights: Tensor, means: Tensor, covariances: Tensor) -> Tensor:
    """Return log(weight_k N(x; mean_k, covariance_k)) for rows `x`, with shape (n, k)."""
    whiteners, log_peaks = _factorize_covariances(weights, covariances)
    return log_peaks - ((x - means[:, None]) @ whiteners).square().sum(2).T / 2


def _factorize_covariances(weights: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor]:
    """Return each component's whitening matrix, and its weighted log density at its mean."""
    cholesky = torch.linalg.cholesky(covariances.double())
    log_normalizers = (
        cholesky.diagonal(dim1=1, dim2=2).log().sum(1)
        + cholesky.shape[1] * math.log(2 * math.pi) / 2
    )
    return torch.linalg.inv(cholesky).mT.to(weights.dtype), weights.log() - log_normalizers.to(
        weights.dtype
    )


class MixtureEnergy(nn.Module):
    """(n, d) -> (n,): the negative log likelihood minus its lower bound, on a log scale."""

    whiteners: Tensor
    shifts: Tensor
    peaks: Tensor

    def __init__(self, weights: Tensor, means: Tensor, covariances: Tensor) -> None:
        super().__init__()
        whiteners, log_peaks = _factorize_covariances(weights, covariances)
        self.component_count, self.width = means.shape
        self.register_buffer("whiteners", whiteners.transpose(0, 1).flatten(1).float().contiguous())
        self.register_buffer("shifts", -(means[:, None] @ whiteners).flatten().float())
        self.register_buffer("peaks", (log_peaks - log_peaks.logsumexp(0)).float())

    def forward(self, x: Tensor) -> Tensor:
        whitened = torch.addmm(self.shifts, x, self.whiteners).reshape(
            -1, self.component_count, self.width
        )
        energy = -(self.peaks - whitened.square().sum(2) / 2).logsumexp(1)
        return (1 + energy.relu()).log() / 2
