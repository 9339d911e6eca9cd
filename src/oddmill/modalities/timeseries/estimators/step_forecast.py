"""A trained SRNN's forecast and likelihood, in the units of its input."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from oddmill.modalities.timeseries.estimators.step_network import (
    NextStepNetwork,
    StepFeatureExtractor,
)


class Forecast(NamedTuple):
    """The forecast of the last step from the preceding steps, in the units of x.

    `uncertainty`, of shape (n,), is the entropy of the latent prior. The other fields have shape
    (n, d). `low` and `high` are the bounds of the prediction interval.
    """

    uncertainty: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_output(cls, output: np.ndarray) -> Forecast:
        """Split the (n, 1 + 4d) `output` of a `Forecaster` or of its ONNX graph."""
        return cls(output[:, 0], *np.split(output[:, 1:], 4, axis=1))


class StepLogLikelihood(nn.Module):
    """(n, W, d + 1) -> (n,): the log density of the last step, in the units of x."""

    def __init__(self, extractor: StepFeatureExtractor, network: NextStepNetwork) -> None:
        super().__init__()
        self.reader = extractor
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        features = self.reader(x)
        residual, is_observed, _ = self.network.get_last_step(features)
        log_scale = self.reader.innovations(x).scale[:, -1].log() * is_observed
        _, mixture = self.network(features)
        return -mixture.compute_negative_log_likelihood(residual, is_observed) - log_scale.sum(1)


class Forecaster(nn.Module):
    """(n, W, d + 1) -> (n, 1 + 4d). Indicator and constant columns get their statistics in `x`."""

    def __init__(
        self, extractor: StepFeatureExtractor, network: NextStepNetwork, x: Tensor, coverage: float
    ) -> None:
        super().__init__()
        self.reader = extractor
        self.network = network
        self.quantile_levels = ((1 - coverage) / 2, (1 + coverage) / 2)
        last_step = x[:, -1, :-1]
        columns = extractor.innovations.columns
        self.scatter_matrix = torch.eye(last_step.shape[1])[columns]
        bounds = last_step.quantile(torch.tensor(self.quantile_levels), 0)
        self.fallback_statistics = torch.cat(
            [last_step.mean(0)[None], last_step.var(0)[None], bounds]
        )
        self.fallback_statistics[:, columns] = 0

    def forward(self, x: Tensor) -> Tensor:
        innovations = self.reader.innovations
        # A placeholder replaces the last step, so that its missing values are forecast too.
        elapsed = x[:, -1:, -1:]
        placeholder = torch.zeros_like(elapsed) + innovations.centre @ self.scatter_matrix
        x = torch.cat([x[:, :-1], torch.cat([placeholder, elapsed], 2)], 1)
        outputs = innovations(x)
        linear_forecast = outputs.forecast[:, -1]
        scale = outputs.scale[:, -1]
        prior, mixture = self.network(self.reader(x))
        bounds = (mixture.compute_quantile(level) for level in self.quantile_levels)
        mean, low, high = (
            linear_forecast + scale * residual for residual in (mixture.compute_mean(), *bounds)
        )
        statistics = torch.stack([mean, mixture.compute_variance() * scale.square(), low, high], 1)
        statistics = statistics @ self.scatter_matrix + self.fallback_statistics
        return torch.cat([prior.entropy()[:, None], statistics.flatten(1)], 1)
