"""Scores the last step of a window by its negative log likelihood under an SRNN."""

import math
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from oddmill.detectors.base import estimate_location_and_scale
from oddmill.detectors.search import sample_rows
from oddmill.encoders.estimator import run_in_chunks
from oddmill.encoders.scaling import apply_signed_log
from oddmill.encoders.srnn import DiagonalGaussian
from oddmill.errors import TrainingError
from oddmill.modalities.timeseries.estimators.base import BaseWindowEstimator
from oddmill.modalities.timeseries.estimators.innovations import Innovations
from oddmill.modalities.timeseries.estimators.step_forecast import (
    Forecast,
    Forecaster,
    StepLogLikelihood,
)
from oddmill.modalities.timeseries.estimators.step_network import (
    NextStepNetwork,
    StepFeatureExtractor,
)

INTERVAL_COVERAGE = 0.9

_MAX_EPOCHS = 32
_MIN_TRAINING_STEPS = 60
_MAX_NORMALIZATION_ROWS = 2_048
_STANDARD_NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2


class NextStepDetector(BaseWindowEstimator):
    """An SRNN (Fraccaro et al. 2016) over the last `context` steps of (n, W, d + 1) windows.

    It forecasts the residuals of a linear model, so it is initially as accurate as that model, and
    a few hundred rows suffice. Small samples train for fewer than `steps`, to avoid overfitting.

    Attributes:
        module_: Returns (n,) scores on the common scale of all detectors.
        outputs_: Returns `score` and `uncertainty`.
        forecast_: Returns a flattened `Forecast`, with intervals of `INTERVAL_COVERAGE`.
        likelihood_: Returns the (n,) log density of the last step.
        forecast_columns_: The indices of the columns that the network forecasts.
    """

    input_type = "input"

    def __init__(
        self,
        context: int = 8,
        hidden: int = 32,
        latent: int = 4,
        steps: int = 600,
        batch_size: int = 256,
        learning_rate: float = 1e-2,
        seed: int = 0,
    ) -> None:
        self.context = context
        self.hidden = hidden
        self.latent = latent
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def estimate_cost(self, rows: int, width: int) -> float:
        return 0.1 + self._get_step_count(rows) * self.context * (8e-4 + width * 2e-5)

    def fit(self, X: Any, y: Any = None) -> Self:
        x = self._sample_training_windows(X, y)
        extractor = StepFeatureExtractor(Innovations(x), self.context)
        steps = self._get_step_count(len(x))
        network = self.trained(
            lambda: NextStepNetwork(extractor, self.hidden, self.latent, steps),
            run_in_chunks(extractor, x),
            steps=steps,
        )
        sample = sample_rows(x, _MAX_NORMALIZATION_ROWS, self.seed)
        self.module_ = _LikelihoodScore(extractor, network, sample).eval()
        self.outputs_ = _ScoreWithUncertainty(self.module_).eval()
        self.forecast_columns_ = extractor.innovations.columns.tolist()
        self.forecast_ = Forecaster(extractor, network, sample, INTERVAL_COVERAGE).eval()
        self.likelihood_ = StepLogLikelihood(extractor, network).eval()
        self.training_scores_ = run_in_chunks(self.module_, sample).numpy()
        if not np.isfinite(self.training_scores_).all():
            raise TrainingError("the training scores are not finite", code="non_finite_scores")
        return self

    def anomaly_score(self, X: Any) -> np.ndarray:
        """Return one score per window of `X`. Higher is more anomalous."""
        return self._run_module(X)

    def forecast(self, X: Any) -> Forecast:
        """Forecast the last step of each window of `X` from the preceding steps."""
        return Forecast.from_output(self._run_module(X, "forecast_"))

    def compute_log_likelihood(self, X: Any) -> np.ndarray:
        """Return the (n,) log density of each window's last step, in the units of `X`."""
        return self._run_module(X, "likelihood_")

    def _get_step_count(self, row_count: int) -> int:
        return min(self.steps, max(_MAX_EPOCHS * row_count // self.batch_size, _MIN_TRAINING_STEPS))

    def get_scoring_module(self) -> nn.Module:
        return self.outputs_


class _LikelihoodScore(nn.Module):
    """(n, W, d + 1) -> (n,): the negative log likelihood, less its median for as many values."""

    def __init__(
        self, extractor: StepFeatureExtractor, network: NextStepNetwork, x: Tensor
    ) -> None:
        super().__init__()
        self.reader = extractor
        self.network = network
        self.location = 0.0
        self.scale = 1.0
        excess, signal_count, _ = self._compute_excess(x)
        self.median_excess = (excess / signal_count)[signal_count > 0].median().item()
        self.location, self.scale = estimate_location_and_scale(run_in_chunks(self, x))

    def _compute_excess(self, x: Tensor) -> tuple[Tensor, Tensor, DiagonalGaussian]:
        """Return the negative log likelihood, the number of values with a signal, and the prior.

        The expected contribution of each observed value without a signal is subtracted.
        """
        features = self.reader(x)
        residual, is_observed, has_signal = self.network.get_last_step(features)
        prior, mixture = self.network(features)
        loss = mixture.compute_negative_log_likelihood(residual, is_observed)
        excess = loss - _STANDARD_NORMAL_ENTROPY * (is_observed - has_signal).sum(1)
        return excess, has_signal.sum(1), prior

    def score_with_prior(self, x: Tensor) -> tuple[Tensor, DiagonalGaussian]:
        excess, signal_count, prior = self._compute_excess(x)
        score = apply_signed_log(
            (excess - self.median_excess * signal_count) / self.reader.column_count
        )
        return (score - self.location) / self.scale, prior

    def forward(self, x: Tensor) -> Tensor:
        return self.score_with_prior(x)[0]


class _ScoreWithUncertainty(nn.Module):
    def __init__(self, score_module: _LikelihoodScore) -> None:
        super().__init__()
        self.surprise = score_module

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        score, prior = self.surprise.score_with_prior(x)
        return {"score": score, "uncertainty": prior.entropy()}
