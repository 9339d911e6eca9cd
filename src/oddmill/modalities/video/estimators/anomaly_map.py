"""The base class of video detectors, which derive the score from an anomaly map."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from oddmill.detectors.base import estimate_location_and_scale
from oddmill.encoders.estimator import run_in_chunks
from oddmill.errors import TrainingError
from oddmill.modalities.video.estimators.base import BaseVideoEstimator, is_adaptively_sampled

_SEGMENT_COUNT = 16
_MAX_CALIBRATION_WINDOWS = 2_048
_MIN_SCALE = 0.2


class AnomalyMapDetector(BaseVideoEstimator):
    """Scores a frame by the mean of its `top_fraction` most anomalous cells.

    Subclasses implement `fit_module`. After `fit`, `map_` outputs (n, rows, columns) and `module_`
    outputs (n,), both on the common scale of `Detector`. The training windows should be in time
    order within each block, as `score_out_of_sample` assumes.
    """

    input_type = "input"
    has_anomaly_map = True
    top_fraction: ClassVar[float] = 0.05
    normalizes_per_cell: ClassVar[bool] = False

    def fit_module(self, x: Tensor) -> nn.Module:
        """Fit a module that maps windows to distance-like values (n, rows, columns)."""
        raise NotImplementedError

    def score_out_of_sample(self, core: nn.Module, x: Tensor) -> Tensor:
        """Return maps of some training windows, from a second model that was fitted without them.

        Adjacent frames are nearly equal, so whole segments are held out.
        """
        is_held_out = torch.arange(len(x)) * _SEGMENT_COUNT // len(x) % 4 == 2
        return run_in_chunks(self.fit_module(x[~is_held_out]), subsample_windows(x[is_held_out]))

    def fit(self, X: Any, y: Any = None) -> Self:
        x = self._select_normal_windows(X, y)
        with torch.no_grad():
            core = self.fit_module(x).eval()
            maps = self.score_out_of_sample(core, x)
        if not maps.isfinite().all():
            raise TrainingError(
                "the anomaly maps contain non-finite values", code="non_finite_scores"
            )
        cell_rms = maps.square().mean(0).sqrt() * self.normalizes_per_cell
        # Amplify cells that rarely change. The global term limits the amplification of noise.
        gain = 1 / (cell_rms + 0.3 * maps.square().mean().sqrt() + 0.01)
        top_count = max(round(self.top_fraction * gain.numel()), 1)
        scores = _ScoreModule(nn.Identity(), gain, top_count, 0.0, 1.0)(maps)
        location, scale = estimate_location_and_scale(scores, _MIN_SCALE)
        if is_adaptively_sampled(x):
            # Frames without sampled motion have equal scores, and may be nearly all frames.
            scale = max(scale, (scores.quantile(0.98).item() - location) / 4)
        self.module_ = self.within_range_ = _ScoreModule(
            core, gain, top_count, location, scale
        ).eval()
        self.map_ = _MapModule(core, gain, top_count, location, scale).eval()
        self.training_scores_ = ((scores - location) / scale).numpy()
        return self

    def anomaly_score(self, X: Any) -> np.ndarray:
        """Return one score per window of `X`. Higher is more anomalous."""
        return self._run_module(X)


def subsample_windows(x: Tensor) -> Tensor:
    """Return evenly spaced windows of `x`, enough to estimate the scale of the scores."""
    return x[:: math.ceil(len(x) / _MAX_CALIBRATION_WINDOWS)]


class _MapModule(nn.Module):
    gain: Tensor

    def __init__(
        self, core: nn.Module, gain: Tensor, top_count: int, location: float, scale: float
    ) -> None:
        super().__init__()
        self.core = core
        self.top_count = top_count
        self.location = location
        self.scale = scale
        self.register_buffer("gain", gain)

    def standardize_distances(self, distances: Tensor) -> Tensor:
        return ((distances + 0.01).log() - self.location) / self.scale

    def forward(self, windows: Tensor) -> Tensor:
        return self.standardize_distances(self.core(windows) * self.gain)


class _ScoreModule(_MapModule):
    def forward(self, windows: Tensor) -> Tensor:
        cell_distances = (self.core(windows) * self.gain).flatten(1)
        return self.standardize_distances(cell_distances.topk(self.top_count).values.mean(1))
