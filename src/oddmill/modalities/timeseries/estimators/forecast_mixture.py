"""The distribution that the SRNN forecasts: a mixture of diagonal Gaussians."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from oddmill.encoders.srnn import DiagonalGaussian

_BISECTION_STEPS = 20


class ForecastMixture(NamedTuple):
    """`components` has shape (..., k, c). `weights` has shape (k,) and sums to 1."""

    components: DiagonalGaussian
    weights: Tensor

    def compute_negative_log_likelihood(self, values: Tensor, is_observed: Tensor) -> Tensor:
        """Return -log p of the observed `values`: (..., c) -> (...,)."""
        mean, log_variance = self.components
        squares = (values.unsqueeze(-2) - mean).square() * (-log_variance).exp()
        terms = (squares + log_variance + math.log(2 * math.pi)) * is_observed.unsqueeze(-2)
        return -(self.weights.log() - terms.sum(-1) / 2).logsumexp(-1)

    def compute_mean(self) -> Tensor:
        return self._average_components(self.components.mean)

    def compute_variance(self) -> Tensor:
        offsets = self.components.mean - self.compute_mean().unsqueeze(-2)
        return self._average_components(self.components.log_variance.exp() + offsets.square())

    def compute_quantile(self, level: float) -> Tensor:
        """Return the (..., c) quantiles at `level`, by bisection between the components'."""
        mean = self.components.mean
        erf_scale = (self.components.log_variance / 2).exp() * math.sqrt(2)
        quantiles = mean + erf_scale * torch.tensor(2 * level - 1).erfinv().item()
        low = quantiles.amin(-2)
        high = quantiles.amax(-2)
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            mean_erf = self._average_components(((middle.unsqueeze(-2) - mean) / erf_scale).erf())
            is_below = mean_erf < 2 * level - 1
            low = torch.where(is_below, middle, low)
            high = torch.where(is_below, high, middle)
        return (low + high) / 2

    def _average_components(self, values: Tensor) -> Tensor:
        return (values * self.weights[:, None]).sum(-2)
