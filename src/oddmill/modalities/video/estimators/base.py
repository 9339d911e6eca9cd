"""Input validation and contrast-normalized thumbnails for the video estimators."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.estimator import BaseTorchEstimator, run_in_chunks
from oddmill.errors import TrainingError
from oddmill.modalities.video.adaptive import ADAPTIVE_WINDOW_SHAPE
from oddmill.modalities.video.decoding.windows import HEIGHT, WIDTH, WINDOW_SHAPE

CELL_SIZE = 4
THUMBNAIL_HEIGHT = HEIGHT // 2
THUMBNAIL_WIDTH = WIDTH // 2
GRID_SHAPE = (THUMBNAIL_HEIGHT // CELL_SIZE, THUMBNAIL_WIDTH // CELL_SIZE)
MIN_WINDOWS = 16
# In thumbnail units. This is about one gray level, which compression alone can cause.
NOISE_FLOOR = 0.02

# In gray levels. It keeps the noise of a dark, flat image from being amplified.
_MIN_CONTRAST = 8.0
_MAX_TRAINING_WINDOWS = 4_096


def is_adaptively_sampled(windows: Tensor) -> bool:
    """Return whether `windows` have thumbnail size, as adaptive sampling produces."""
    return int(windows.shape[-1]) == THUMBNAIL_WIDTH


def compute_thumbnails(windows: Tensor) -> Tensor:
    """Map windows (n, k, 40, 64) to (n, k, 20, 32), each image at mean 0 and variance near 1."""
    x = (
        windows.float()
        if is_adaptively_sampled(windows)
        else functional.avg_pool2d(windows.float(), 2)
    ).flatten(2)
    x = functional.layer_norm(x, (THUMBNAIL_HEIGHT * THUMBNAIL_WIDTH,), eps=_MIN_CONTRAST**2)
    return x.reshape(-1, int(windows.shape[1]), THUMBNAIL_HEIGHT, THUMBNAIL_WIDTH)


def compute_mean_thumbnail(windows: Tensor) -> Tensor:
    """Return the mean thumbnail of each window (n, 640), which attenuates moving objects."""
    return compute_thumbnails(windows).flatten(2).mean(1)


def sample_by_motion(x: Tensor, seed: int) -> Tensor:
    """Subsample the windows `x`, weighted by motion, which may be rare for a fixed camera."""
    if len(x) <= _MAX_TRAINING_WINDOWS:
        return x
    change = torch.cat(
        [
            compute_thumbnails(chunk[:, -2:]).diff(dim=1).abs().mean((1, 2, 3))
            for chunk in x.split(256)
        ]
    )
    generator = torch.Generator().manual_seed(seed)
    return x[
        torch.multinomial(
            change + change.mean() / 2 + 1e-9, _MAX_TRAINING_WINDOWS, generator=generator
        )
    ]


class BaseVideoEstimator(BaseTorchEstimator):
    """An estimator whose input is uint8 windows (n, 4, 40, 64), with the newest frame last."""

    input_name = "x"

    def _select_normal_windows(self, X: Any, y: Any) -> Tensor:
        """Validate `X`, and drop the windows that `y` marks as known anomalies."""
        x = _validate_windows(X)
        if y is not None and (is_anomaly := np.asarray(y) == 1).any():
            x = x[torch.from_numpy(~is_anomaly)]
        if len(x) < MIN_WINDOWS:
            raise TrainingError(
                f"training requires at least {MIN_WINDOWS} frames, got {len(x)}",
                code="too_few_rows",
            )
        return x

    def _run_module(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "module_")
        return run_in_chunks(self.module_, _validate_windows(X)).numpy()


def _validate_windows(X: Any) -> Tensor:
    x = np.asarray(X)
    if x.shape[1:] not in (WINDOW_SHAPE, ADAPTIVE_WINDOW_SHAPE) or x.dtype != np.uint8:
        raise TrainingError(
            f"windows must be uint8 of shape {WINDOW_SHAPE}, got {x.dtype} of shape {x.shape[1:]}",
            code="invalid_shape",
        )
    return torch.from_numpy(np.require(x, requirements=["C", "W"]))


class PCAProjection(nn.Module):
    """Projects (n, width) onto the `size` leading principal components."""

    centre: Tensor
    axes: Tensor

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, size))

    def fit(self, x: Tensor) -> PCAProjection:
        self.centre.copy_(x.mean(0))
        self.axes.copy_(torch.linalg.eigh(x.T.cov())[1][:, -self.axes.shape[1] :])
        return self

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) @ self.axes
