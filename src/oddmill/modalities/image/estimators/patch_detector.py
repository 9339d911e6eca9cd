"""The base class of detectors that score each patch of an image."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from oddmill.detectors.base import estimate_location_and_scale
from oddmill.encoders.estimator import BaseTorchEstimator
from oddmill.errors import TrainingError
from oddmill.parallel import map_parallel

_BATCH_SIZE = 4
_MAX_NORMALIZATION_IMAGES = 64


class PatchDetector(BaseTorchEstimator):
    """Scores an image by the mean of the top 1% of its patch scores. Subclasses implement `build`.

    `module_` returns that `score` and the `map` of patch scores, on the common scale of all
    detectors. The mean patch at each position is subtracted, so that scores depend on position.
    """

    input_type = "patches"
    accepts_lazy_input = True
    max_patches: int
    seed: int

    def build(self, patches: Tensor, image_indices: Tensor) -> nn.Module:
        """Fit to (m, features) `patches`, which come from the (m,) `image_indices`.

        Returns:
            A module that maps (..., features) to distances (...).
        """
        raise NotImplementedError

    def estimate_cost(self, rows: int, width: int) -> float:
        return 0.3 + rows / 2_000

    @torch.no_grad()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to `X`, of shape (n, features, rows, columns), except the images where `y` is 1."""
        if y is not None and np.any(y):
            X = X[np.flatnonzero(np.asarray(y) != 1)]
        mean, patches, image_indices = self._sample_patches(X)
        if not patches.any():
            raise TrainingError("all training images are identical", code="constant_data")
        module = _PatchScoreModule(mean, self.build(patches, image_indices)).eval()
        sample = X[:: math.ceil(len(X) / _MAX_NORMALIZATION_IMAGES)]
        scores = torch.cat([module(batch)["score"] for batch in _iter_batches(sample)])
        module.location, module.scale = estimate_location_and_scale(scores)
        self.module_ = module
        return self

    def anomaly_score(self, X: Any) -> np.ndarray:
        """Return one score per image of `X`. Higher is more anomalous."""
        with torch.no_grad():
            return torch.cat([self.module_(batch)["score"] for batch in _iter_batches(X)]).numpy()

    def _sample_patches(self, X: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean patch at each position, centred patches, and their image indices.

        Each image contributes the same number of patches.
        """
        first_image = next(_iter_batches(X[:1])).flatten(2)[0]
        feature_count, position_count = first_image.shape
        per_image = min(math.ceil(self.max_patches / len(X)), position_count)
        generator = torch.Generator().manual_seed(self.seed)
        draws = torch.rand(len(X), position_count, generator=generator)
        positions = draws.argsort(1)[:, :per_image]
        total = torch.zeros_like(first_image)
        patches = torch.empty(len(X), per_image, feature_count)
        images = (image for batch in _iter_batches(X) for image in batch.flatten(2))
        for index, image in enumerate(images):
            total += image
            patches[index] = image[:, positions[index]].T
        mean = (total / len(X)).T.contiguous()
        for image_patches, image_positions in zip(patches, positions, strict=True):
            image_patches -= mean[image_positions]
        return mean, patches.flatten(0, 1), torch.arange(len(X)).repeat_interleave(per_image)


def _iter_batches(X: Any) -> Iterator[Tensor]:
    starts = range(0, len(X), _BATCH_SIZE)
    return map_parallel(
        lambda start: torch.as_tensor(np.asarray(X[start : start + _BATCH_SIZE])), starts
    )


class _PatchScoreModule(nn.Module):
    mean: Tensor

    def __init__(self, mean: Tensor, distance: nn.Module) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.distance = distance
        self.location = 0.0
        self.scale = 1.0

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        distances = self.distance(x.flatten(2).transpose(1, 2) - self.mean)
        patch_scores = ((distances + 1e-3).log() - self.location) / self.scale
        return {
            "score": patch_scores.topk(max(len(self.mean) // 100, 1)).values.mean(1),
            "map": patch_scores.reshape(-1, int(x.shape[2]), int(x.shape[3])),
        }
