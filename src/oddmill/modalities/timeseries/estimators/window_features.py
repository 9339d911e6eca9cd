"""Encodes a window as one feature vector, for the tabular detectors."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from oddmill.errors import TrainingError
from oddmill.modalities.timeseries.estimators.base import BaseWindowEstimator, lag_one_step
from oddmill.modalities.timeseries.estimators.innovations import Innovations
from oddmill.modalities.timeseries.estimators.robust_statistics import (
    compute_robust_rms,
    compute_winsorized_mean,
)

# Added before the logarithm, which would otherwise be infinite for a stuck sensor.
_ROUGHNESS_OFFSET = 0.05
_MIN_WINDOWS = 10


class WindowFeatures(BaseWindowEstimator):
    """(n, W, d + 1) -> (n, p), by averaging over the last 1, `short` and `long` steps.

    Three statistics are averaged per column: its level, unless it drifts; its residual from a
    linear forecast; and its roughness, which is low for a stuck sensor and high for noise.

    Indicator and constant columns are passed through. Each indicator also gets a feature that is 1
    if it changed at the last step.
    """

    input_name = "x"

    def __init__(self, short: int = 4, long: int = 16) -> None:
        self.short = short
        self.long = long

    def estimate_cost(self, rows: int, width: int) -> float:
        return 0.05 + min(rows * width, 250_000) * 1.2e-5

    def fit(self, X: Any, y: Any = None) -> Self:
        x = self._sample_training_windows(X, y)
        if not 1 < self.short < self.long <= x.shape[1]:
            raise TrainingError(
                f"1 < short < long <= {x.shape[1]} is required, got short={self.short} and"
                f" long={self.long}",
                code="invalid_setting",
            )
        self.module_ = _WindowStatistics(Innovations(x), x, self.short, self.long).eval()
        return self

    def transform(self, X: Any) -> np.ndarray:
        return self._run_module(X)


class _WindowStatistics(nn.Module):
    """Computes the standardised averages.

    Attributes:
        centres: Row k - 1 has the means of the averages over k observed values, so that the start
            of a series is compared with averages of equal length.
        spreads: The corresponding standard deviations.
        kept: The indices of the averages that are output.
        others: The indices of the input columns that are passed through.
    """

    centres: Tensor
    spreads: Tensor
    kept: Tensor
    others: Tensor

    def __init__(self, innovations: Innovations, x: Tensor, short: int, long: int) -> None:
        super().__init__()
        self.innovations = innovations
        self.spans = (1, short, long)
        self.column_count = len(innovations.columns)
        statistics, is_observed = (
            tensor[:, -long:].flip(1) for tensor in self._compute_step_statistics(x)
        )
        counts = is_observed.cumsum(1)
        averages = self._compute_averages(statistics.cumsum(1), counts)
        centres = [torch.zeros(3 * self.column_count)]
        spreads = [torch.ones(3 * self.column_count)]
        for count in range(1, long + 1):
            step_mask = is_observed * (counts == count)
            means = (averages * step_mask).sum(1)
            window_mask = step_mask.sum(1)
            centre = compute_winsorized_mean(means, window_mask)
            spread = compute_robust_rms(means - centre, window_mask)
            is_estimable = window_mask.sum(0) >= _MIN_WINDOWS
            centres.append(torch.where(is_estimable, centre, centres[-1]))
            spreads.append(torch.where(is_estimable & (spread > 1e-3), spread, spreads[-1]))
        self.register_buffer("centres", torch.stack(centres[1:]))
        self.register_buffer("spreads", torch.stack(spreads[1:]))

        # A nearly collinear feature would only add noise to a covariance estimate.
        stationary = ~innovations.drifting
        persistent = innovations.persistent
        all_columns = torch.ones_like(stationary)
        # One line per span, with the masks of level, residual and roughness.
        masks = [
            *(stationary, all_columns, ~all_columns),
            *(~persistent, persistent, all_columns),
            *(stationary, persistent, all_columns),
        ]
        self.register_buffer("kept", torch.cat(masks).nonzero()[:, 0])
        is_passthrough = torch.ones(x.shape[2] - 1, dtype=torch.bool)
        is_passthrough[innovations.columns] = False
        self.register_buffer("others", is_passthrough.nonzero()[:, 0])

    def forward(self, x: Tensor) -> Tensor:
        statistics, is_observed = self._compute_step_statistics(x)
        features = []
        for span in self.spans:
            counts = is_observed[:, -span:].sum(1)
            means = self._compute_averages(statistics[:, -span:].sum(1), counts)
            rows = (counts - 1).relu().long()
            standardized = (means - self.centres.gather(0, rows)) / self.spreads.gather(0, rows)
            features.append(standardized * counts.clamp(max=1))
        has_changed = (x[:, -1] != x[:, -2]).float() * (x[:, -2, -1:] >= 0)
        groups = [
            (torch.cat(features, 1), self.kept),
            (x[:, -1], self.others),
            (has_changed, self.innovations.marks),
        ]
        return torch.cat(
            [group.index_select(1, indices) for group, indices in groups if len(indices)], 1
        )

    def _compute_step_statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return level, residual and roughness as (n, W, 3c), and the mask of observed values."""
        outputs = self.innovations(x)
        change = outputs.level - lag_one_step(outputs.level)
        roughness = (
            torch.where(self.innovations.persistent, outputs.residual, change).abs()
            * outputs.has_predecessor
        )
        statistics = torch.cat([outputs.level, outputs.residual, roughness], 2)
        masks = [outputs.is_observed, outputs.is_observed, outputs.has_predecessor]
        return statistics, torch.cat(masks, 2)

    def _compute_averages(self, sums: Tensor, counts: Tensor) -> Tensor:
        """Divide `sums` by `counts`, and take the logarithm of the roughness."""
        means = sums / counts.clamp(min=1)
        level_and_residual = means[..., : 2 * self.column_count]
        roughness = means[..., 2 * self.column_count :]
        return torch.cat([level_and_residual, (roughness + _ROUGHNESS_OFFSET).log()], -1)
