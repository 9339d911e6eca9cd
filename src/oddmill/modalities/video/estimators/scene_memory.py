"""The residual of a frame against the most similar training frames."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.detectors.search import sample_rows
from oddmill.encoders.estimator import split_into_chunks
from oddmill.modalities.video.estimators.anomaly_map import AnomalyMapDetector
from oddmill.modalities.video.estimators.base import (
    CELL_SIZE,
    NOISE_FLOOR,
    THUMBNAIL_HEIGHT,
    THUMBNAIL_WIDTH,
    PCAProjection,
    compute_mean_thumbnail,
)

_SEARCH_DIMENSIONS = 48


class SceneMemory(AnomalyMapDetector):
    """Uses the `k` nearest of `max_rows` stored scenes as the background.

    Each illumination therefore has its own background. The map (n, 10, 16) is the local error
    against the mean of those scenes. A pixel may match any value within half a pixel (after
    Birchfield and Tomasi 1998), which tolerates camera shake and slightly displaced objects.

    The model contains thumbnails of training frames, and is as sensitive as they are.
    """

    top_fraction = 0.03
    normalizes_per_cell = True

    def __init__(self, k: int = 5, max_rows: int = 1_024, seed: int = 0) -> None:
        self.k = k
        self.max_rows = max_rows
        self.seed = seed

    def estimate_cost(self, rows: int, width: int) -> float:
        return 0.4

    def fit_module(self, x: Tensor) -> nn.Module:
        stored_windows = sample_rows(x, self.max_rows, self.seed)
        return _SceneResidual(
            torch.cat(
                [compute_mean_thumbnail(chunk) for chunk in split_into_chunks(stored_windows)]
            ),
            self.k,
        )


class _SceneResidual(nn.Module):
    bounds: Tensor
    keys: Tensor
    norms: Tensor

    def __init__(self, scenes: Tensor, k: int) -> None:
        super().__init__()
        self.k = min(k, len(scenes))
        self.project = PCAProjection(scenes.shape[1], _SEARCH_DIMENSIONS).fit(scenes)
        keys = self.project(scenes)
        images = scenes.reshape(-1, 1, THUMBNAIL_HEIGHT, THUMBNAIL_WIDTH)
        extremes = [sign * functional.max_pool2d(sign * images, 3, 1, 1) for sign in (-1, 1)]
        self.register_buffer("bounds", (torch.cat(extremes, 1) + images).flatten(2) / 2)
        self.register_buffer("keys", (-2 * keys.T).contiguous())
        self.register_buffer("norms", keys.square().sum(1))

    def forward(self, windows: Tensor) -> Tensor:
        scene = compute_mean_thumbnail(windows)
        distances = torch.addmm(self.norms, self.project(scene), self.keys)
        neighbors = distances.topk(self.k, largest=False).indices
        low, high = self.bounds[neighbors].mean(1).unbind(1)
        errors = (
            (scene - high)
            .maximum(low - scene)
            .relu()
            .square()
            .reshape(-1, 1, THUMBNAIL_HEIGHT, THUMBNAIL_WIDTH)
        )
        local_errors = functional.avg_pool2d(
            errors, CELL_SIZE, CELL_SIZE // 2, padding=CELL_SIZE // 4
        )
        return (local_errors + NOISE_FLOOR**2).sqrt().flatten(1, 2)
