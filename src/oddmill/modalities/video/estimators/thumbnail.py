"""An encoder without training: a small contrast-normalized image of the scene."""

import math
from typing import Any, Self

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.base import compute_effective_rank
from oddmill.encoders.estimator import run_in_chunks
from oddmill.modalities.video.estimators.base import (
    THUMBNAIL_HEIGHT,
    THUMBNAIL_WIDTH,
    BaseVideoEstimator,
    compute_mean_thumbnail,
)


class Thumbnail(BaseVideoEstimator):
    """`module_` maps windows to (n, 160): 10 x 16 pixels."""

    def fit(self, X: Any, y: Any = None) -> Self:
        x = self._select_normal_windows(X, y)
        self.module_ = _ThumbnailEmbedding().eval()
        self.effective_rank_ = compute_effective_rank(
            run_in_chunks(self.module_, x[:: math.ceil(len(x) / 1_024)])
        )
        return self

    def transform(self, X: Any) -> np.ndarray:
        return self._run_module(X)


class _ThumbnailEmbedding(nn.Module):
    def forward(self, windows: Tensor) -> Tensor:
        return functional.avg_pool2d(
            compute_mean_thumbnail(windows).reshape(-1, 1, THUMBNAIL_HEIGHT, THUMBNAIL_WIDTH), 2
        ).flatten(1)
