"""The base class of detectors, which puts their scores on a common scale."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import OutlierMixin
from torch import Tensor, nn

from oddmill.detectors.weighted_sum import WeightedSum
from oddmill.encoders.estimator import BaseTorchEstimator, run_in_chunks
from oddmill.encoders.scaling import OutOfRangePenalty, Standardizer, TailCompressor
from oddmill.errors import TrainingError

_MAX_SCALE_ROWS = 1_024


class Detector(OutlierMixin, BaseTorchEstimator):
    """The base class of detectors. A subclass implements `build`.

    Scores are 0 for the median training row and approximately 1 at the 90th percentile, so that the
    scores of different detectors can be added.

    Attributes:
        range_exponent: Passed to `Standardizer.fit`.
        compresses_tails: Whether a `TailCompressor` precedes the standardisation.
        min_spread: The lower bound of the scale by which the scores are divided.
    """

    range_exponent: ClassVar[float] = 0.0
    compresses_tails: ClassVar[bool] = False
    min_spread: ClassVar[float] = 0.02

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        """Fit to the standardised normal rows `x` and the labelled `anomalies`.

        Returns:
            A module from (n, d) to (n,), where higher is more anomalous. It must be exportable to
            ONNX, and should grow like the logarithm of a distance.
        """
        raise NotImplementedError

    def score_out_of_sample(self, core: nn.Module, x: Tensor) -> Tensor:
        """Return the scores that `core` gives the training rows `x`.

        A detector whose in-sample scores are biased low overrides this with a correction.
        """
        return run_in_chunks(core, x)

    def fit(self, X: Any, y: Any = None, column_weights: np.ndarray | None = None) -> Self:
        """Fit the detector and the scale of its scores.

        Args:
            X: Training rows, of shape (n, d).
            y: Labels, where 1 marks a known anomaly.
            column_weights: Factors for the standardised columns, of shape (d,).

        Raises:
            TrainingError: The rows or labels are insufficient, or the scores are not finite.
        """
        normal, anomalies = self._prepare_training_rows(X, y)
        rows = torch.cat([normal, anomalies]) if self.needs_labels else normal
        varying_columns = (rows.amax(0) > rows.amin(0)).nonzero()[:, 0]
        if not len(varying_columns):
            raise TrainingError(
                "every column is constant in the training rows", code="constant_data"
            )
        scaler = _ColumnScaler(varying_columns, rows, self, column_weights)
        x = scaler(normal)
        with torch.no_grad():
            core = self.build(x, scaler(anomalies)).eval()
            scores = self.score_out_of_sample(core, x[:: math.ceil(len(x) / _MAX_SCALE_ROWS)])
        if not scores.isfinite().all():
            raise TrainingError("the scores are not finite", code="non_finite_scores")
        centre, spread = estimate_location_and_scale(scores, self.min_spread)
        self.within_range_ = _NormalizedScore(scaler, core, centre, spread).eval()
        self.module_ = WeightedSum(
            [self.within_range_, OutOfRangePenalty(normal)], [1.0, 1.0]
        ).eval()
        self.training_scores_ = ((scores - centre) / spread).numpy()
        self.offset_ = -float(np.quantile(self.training_scores_, 0.99, method="higher")) - 1e-4
        return self

    def get_scoring_module(self) -> nn.Module:
        """Return the module without the out-of-range term, which an ensemble adds only once."""
        return self.within_range_

    def anomaly_score(self, X: Any) -> np.ndarray:
        """Return the float32 score of each row of `X`. Higher is more anomalous."""
        return self._run_module(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the negated scores of `X` as float64, by scikit-learn's convention."""
        return -self.anomaly_score(X).astype(np.float64)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return values that are negative above the 99th percentile of the training scores."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Return -1 for each anomalous row of `X`, and 1 for each normal row."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def fit_predict(self, X: Any, y: Any = None, **kwargs: Any) -> np.ndarray:
        return self.fit(X, y, **kwargs).predict(X)


def estimate_location_and_scale(scores: Tensor, min_spread: float = 0.02) -> tuple[float, float]:
    """Return the median of `scores`, and a robust scale of at least `min_spread`."""
    low, median, high = torch.quantile(
        scores.double(), torch.tensor([0.1, 0.5, 0.9]).double()
    ).tolist()
    return median, max((high - low) / 2, scores.std().item() / 2, min_spread)


class _ColumnScaler(nn.Module):
    """Selects the non-constant `columns` and standardises them."""

    columns: Tensor

    def __init__(
        self, columns: Tensor, x: Tensor, detector: Detector, weights: np.ndarray | None
    ) -> None:
        super().__init__()
        self.register_buffer("columns", columns)
        compress = TailCompressor(x[:, columns]) if detector.compresses_tails else nn.Identity()
        standardise = Standardizer(len(columns)).fit(
            compress(x[:, columns]), detector.range_exponent
        )
        if weights is not None:
            standardise.gain *= torch.tensor(weights, dtype=torch.float32)[columns]
        self.standardise = nn.Sequential(compress, standardise)
        self.prefix_width = len(columns) if columns[-1] == len(columns) - 1 else None

    def forward(self, x: Tensor) -> Tensor:
        # A slice runs much faster than a gather.
        return self.standardise(
            x[:, : self.prefix_width] if self.prefix_width else x[:, self.columns]
        )


class _NormalizedScore(nn.Module):
    def __init__(self, scaler: nn.Module, core: nn.Module, centre: float, spread: float) -> None:
        super().__init__()
        self.scaler = scaler
        self.core = core
        self.centre = centre
        self.spread = spread

    def forward(self, x: Tensor) -> Tensor:
        return (self.core(self.scaler(x)) - self.centre) / self.spread
