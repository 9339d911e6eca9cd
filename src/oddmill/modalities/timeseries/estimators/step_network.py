"""The SRNN for time series: its input features, its forecast and its loss."""

import math

import torch
from torch import Tensor, nn

from oddmill.encoders.scaling import apply_signed_log
from oddmill.encoders.srnn import SRNN, DiagonalGaussian
from oddmill.encoders.training import Network, mlp
from oddmill.modalities.timeseries.estimators.base import lag_one_step
from oddmill.modalities.timeseries.estimators.forecast_mixture import ForecastMixture
from oddmill.modalities.timeseries.estimators.innovations import Innovations

_LATENT_POINT_COUNT = 12
_MAX_TRAINING_RESIDUAL = 8.0
_FALLBACK_WEIGHT = 0.01
_FALLBACK_VARIANCE = 9.0


class StepFeatureExtractor(nn.Module):
    """(n, W, d + 1) -> (n, context, 3c + input_size).

    Each step has the c residuals, their `is_observed` and `has_signal` masks, and the network's
    inputs: the features of the preceding step, the elapsed time, and whether the step exists.

    A persistent column's level is omitted, so that the forecast of a random walk is independent of
    its position.
    """

    def __init__(self, innovations: Innovations, context: int) -> None:
        super().__init__()
        self.innovations = innovations
        self.context_steps = context
        self.column_count = len(innovations.columns)
        self.input_size = 4 * self.column_count + len(innovations.marks) + 2

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.innovations(x)
        context = slice(-self.context_steps - 1, None)
        residual = outputs.residual[:, context]
        is_observed = outputs.is_observed[:, context]
        has_signal = outputs.has_signal[:, context]
        signal = outputs.signal[:, context] / self.innovations.scales[0]
        elapsed = x[:, context, -1:]
        observations = [
            apply_signed_log(residual) * has_signal,
            (residual.abs() + 0.02).log() * has_signal / 2,
            has_signal,
        ]
        indicators = x[:, context].index_select(2, self.innovations.marks)
        observations += [apply_signed_log(signal), apply_signed_log(indicators)]
        timing = [(elapsed.clamp(min=0) + 1).log(), (elapsed >= 0).float()]
        lagged = lag_one_step(torch.cat(observations, 2))
        return torch.cat([residual, is_observed, has_signal, lagged, *timing], 2)[:, 1:]


class NextStepNetwork(Network):
    """An SRNN that forecasts a mixture of the emissions at fixed points of the latent prior.

    The mixture has no sampling noise, but has heavy tails and correlated columns. One wide fallback
    component, centred on the linear forecast, bounds the loss of an overconfident forecast on a new
    stream.
    """

    points: Tensor
    weights: Tensor

    def __init__(
        self, extractor: StepFeatureExtractor, hidden: int, latent: int, steps: int
    ) -> None:
        super().__init__()
        self.column_count = extractor.column_count
        self.total_steps = steps
        self.completed_steps = 0
        self.srnn = SRNN(extractor.input_size, self.column_count, hidden, latent)
        self.from_state = nn.Linear(hidden, hidden)
        self.from_latent = nn.Linear(latent, hidden)
        self.emit = mlp(hidden, 2 * self.column_count)
        with torch.no_grad():
            for parameter in self.emit.parameters():
                parameter.mul_(0.1)
        points = nn.init.orthogonal_(torch.empty(_LATENT_POINT_COUNT // 2, latent))
        points = points / points.square().mean(0).sqrt()
        self.register_buffer("points", torch.cat([points, -points]))
        point_weights = [(1 - _FALLBACK_WEIGHT) / _LATENT_POINT_COUNT] * _LATENT_POINT_COUNT
        self.register_buffer("weights", torch.tensor([*point_weights, _FALLBACK_WEIGHT]))

    def forward(self, features: Tensor) -> tuple[DiagonalGaussian, ForecastMixture]:
        """Return the last step's (n, latent) prior, and the forecast of its residuals."""
        state, prior = self._run_filter(features)
        return prior, self._build_mixture(state, prior, self.get_last_step(features)[2])

    def get_last_step(self, features: Tensor) -> list[Tensor]:
        """Return the last step's `residual`, `is_observed` and `has_signal`, each (n, c)."""
        width = self.column_count
        return [features[:, -1, i * width : (i + 1) * width] for i in range(3)]

    def loss(self, batch: Tensor) -> Tensor:
        """Return the negative ELBO plus the forecast's negative log likelihood, which scoring uses.

        Only the last step contributes. Windows overlap, so earlier steps would leak the rows that
        are held out for early stopping, and those that were trimmed.
        """
        self.completed_steps += self.training
        kl_weight = (
            min(0.2 + 3.2 * self.completed_steps / self.total_steps, 1) if self.training else 1
        )
        state, prior = self._run_filter(batch)
        residual, is_observed, has_signal = self.get_last_step(batch)
        observation = apply_signed_log(residual) * has_signal
        posterior = self.srnn.compute_posterior(prior, state, observation)
        emission = self._compute_emission(state, posterior.sample()[:, None], has_signal)
        # Training rows contain anomalies too, and one outlier must not dominate the gradient.
        residual = residual.clamp(-_MAX_TRAINING_RESIDUAL, _MAX_TRAINING_RESIDUAL)
        reconstruction = ForecastMixture(emission, state.new_ones(1))
        reconstruction_loss = reconstruction.compute_negative_log_likelihood(residual, is_observed)
        forecast = self._build_mixture(state, prior, has_signal)
        forecast_loss = forecast.compute_negative_log_likelihood(residual, is_observed)
        negative_elbo = reconstruction_loss + kl_weight * posterior.compute_kl_divergence(prior)
        return (negative_elbo + forecast_loss).mean() / (2 * self.column_count)

    def _run_filter(self, features: Tensor) -> tuple[Tensor, DiagonalGaussian]:
        """Return the last step's state and prior, using the posterior mean at each earlier step."""
        width = self.column_count
        inputs = features[..., 3 * width :].unbind(1)
        observations = (
            apply_signed_log(features[..., :width]) * features[..., 2 * width : 3 * width]
        ).unbind(1)
        state, prior = self.srnn.compute_prior(
            inputs[0], *self.srnn.create_initial_state(inputs[0])
        )
        for step_input, observation, next_input in zip(
            inputs, observations, inputs[1:], strict=False
        ):
            z = self.srnn.compute_posterior(prior, state, observation).mean
            is_present = step_input[:, -1:]
            state, prior = self.srnn.compute_prior(next_input, state * is_present, z * is_present)
        return state, prior

    def _build_mixture(
        self, state: Tensor, prior: DiagonalGaussian, has_signal: Tensor
    ) -> ForecastMixture:
        deviation = (prior.log_variance / 2).exp()
        z = prior.mean.unsqueeze(-2) + deviation.unsqueeze(-2) * self.points
        fallback = DiagonalGaussian(
            torch.zeros_like(has_signal), math.log(_FALLBACK_VARIANCE) * has_signal
        )
        pairs = zip(self._compute_emission(state, z, has_signal), fallback, strict=True)
        components = DiagonalGaussian(
            *(torch.cat([emitted, extra.unsqueeze(-2)], -2) for emitted, extra in pairs)
        )
        return ForecastMixture(components, self.weights)

    def _compute_emission(self, state: Tensor, z: Tensor, has_signal: Tensor) -> DiagonalGaussian:
        """`z` is (..., points, latent). A value without a signal is standard normal."""
        activations = self.from_state(state).unsqueeze(-2) + self.from_latent(z)
        mean, log_variance = DiagonalGaussian.from_layer_output(
            self.emit(nn.functional.leaky_relu(activations))
        )
        mask = has_signal.unsqueeze(-2)
        return DiagonalGaussian(mean * mask, log_variance * mask)
