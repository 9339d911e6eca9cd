"""The stochastic recurrent network of Fraccaro et al. 2016, which sequences and video share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.training import mlp


class DiagonalGaussian(NamedTuple):
    """A Gaussian over the last axis, with a diagonal covariance."""

    mean: Tensor
    log_variance: Tensor

    @classmethod
    def from_layer_output(cls, output: Tensor) -> DiagonalGaussian:
        """Split `output` into the mean and the log variance, which is bounded below by -9."""
        size = int(output.shape[-1]) // 2
        return cls(output[..., :size], functional.softplus(output[..., size:] + 9) - 9)

    def sample(self) -> Tensor:
        """Return a reparameterised sample."""
        return self.mean + (self.log_variance / 2).exp() * torch.randn_like(self.mean)

    def entropy(self) -> Tensor:
        return (self.log_variance + math.log(2 * math.pi * math.e)).sum(-1) / 2

    def compute_kl_divergence(self, prior: DiagonalGaussian) -> Tensor:
        """Return KL(self || `prior`)."""
        log_ratio = self.log_variance - prior.log_variance
        squared_distance = (self.mean - prior.mean).square() / prior.log_variance.exp()
        return (log_ratio.exp() + squared_distance - log_ratio - 1).sum(-1) / 2


class SRNN(nn.Module):
    """Processes one time step of n independent streams: series, or the cells of a grid.

    `compute_prior` takes the past observation, and returns the prior of the latent variable of the
    next one. `compute_posterior` conditions on that next observation, and never on later ones.
    """

    def __init__(self, inputs: int, observed: int, hidden: int, latent: int) -> None:
        super().__init__()
        self.hidden_size = hidden
        self.latent_size = latent
        self.recur = nn.GRUCell(inputs, hidden)
        self.prior = mlp(hidden + latent, hidden, 2 * latent)
        self.posterior = mlp(hidden + latent + observed, hidden, 2 * latent)

    def create_initial_state(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return zero d (n, hidden) and z (n, latent), with n and the device taken from `like`."""
        zeros = torch.zeros_like(like[:, :1])
        return zeros.expand(-1, self.hidden_size), zeros.expand(-1, self.latent_size)

    def compute_prior(self, g: Tensor, d: Tensor, z: Tensor) -> tuple[Tensor, DiagonalGaussian]:
        """Return d_t and p(z_t | z_{t-1}, d_t), given the input `g` (n, inputs)."""
        d = self.recur(g, d)
        return d, DiagonalGaussian.from_layer_output(self.prior(torch.cat([d, z], 1)))

    def compute_posterior(
        self, prior: DiagonalGaussian, d: Tensor, observed: Tensor
    ) -> DiagonalGaussian:
        """Return the posterior given `observed`. Its mean is that of `prior` plus a residual."""
        residual = DiagonalGaussian.from_layer_output(
            self.posterior(torch.cat([d, prior.mean, observed], 1))
        )
        return DiagonalGaussian(prior.mean + residual.mean, residual.log_variance)
