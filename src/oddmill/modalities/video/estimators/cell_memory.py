"""The distance of each grid cell from the training patches of the same cell."""

import torch
from torch import Tensor, nn

from oddmill.detectors.search import sample_rows
from oddmill.encoders.estimator import split_into_chunks
from oddmill.modalities.video.estimators.anomaly_map import AnomalyMapDetector
from oddmill.modalities.video.estimators.base import (
    CELL_SIZE,
    GRID_SHAPE,
    NOISE_FLOOR,
    compute_thumbnails,
)

_MAX_POOL_WINDOWS = 4_096
_PATCHES_PER_ROUND = 16


class CellMemory(AnomalyMapDetector):
    """A patch memory (as in PatchCore, Roth et al. 2022) for each cell of a 5 x 8 grid.

    A patch holds the appearance of a cell and its latest change. A normal object at an unusual
    position, speed or direction is therefore far from the `patches` stored for that cell.
    """

    normalizes_per_cell = True

    def __init__(self, patches: int = 256, seed: int = 0) -> None:
        self.patches = patches
        self.seed = seed

    def estimate_cost(self, rows: int, width: int) -> float:
        return 0.2 + min(rows, _MAX_POOL_WINDOWS) * self.patches * 1e-6

    def fit_module(self, x: Tensor) -> nn.Module:
        pool = torch.cat(
            [
                _extract_patches(chunk)
                for chunk in split_into_chunks(sample_rows(x, _MAX_POOL_WINDOWS, self.seed))
            ],
            1,
        )
        return _NearestPatchDistance(_select_coreset(pool, self.patches, self.seed))


def _extract_patches(windows: Tensor) -> Tensor:
    """Return the appearance and frame difference of each cell, with shape (40, n, 32)."""
    previous, newest = compute_thumbnails(windows[:, -2:]).split(1, 1)
    channels = torch.cat([newest, newest - previous], 1).reshape(
        -1, 2, GRID_SHAPE[0], CELL_SIZE, GRID_SHAPE[1], CELL_SIZE
    )
    return channels.permute(2, 4, 0, 1, 3, 5).reshape(
        GRID_SHAPE[0] * GRID_SHAPE[1], -1, 2 * CELL_SIZE**2
    )


def _select_coreset(pool: Tensor, count: int, seed: int) -> Tensor:
    """Reduce (cells, n, d) to (cells, count, d) by batched k-means++ (Arthur and Vassilvitskii
    2007).

    A uniform sample would be mostly background, and the farthest points mostly anomalies.
    """
    if pool.shape[1] <= count:
        return pool
    generator = torch.Generator().manual_seed(seed)
    cells = torch.arange(len(pool))[:, None]
    selected = [pool[:, :_PATCHES_PER_ROUND]]
    norms = pool.square().sum(2)
    min_distances = torch.full_like(norms, torch.inf)
    for _ in range(count // _PATCHES_PER_ROUND - 1):
        latest = selected[-1]
        partial_distances = torch.baddbmm(latest.square().sum(2, True), latest, pool.mT, alpha=-2)
        min_distances = min_distances.minimum((partial_distances.amin(1) + norms).clamp(min=1e-9))
        selected.append(
            pool[cells, torch.multinomial(min_distances, _PATCHES_PER_ROUND, generator=generator)]
        )
    return torch.cat(selected, 1)


class _NearestPatchDistance(nn.Module):
    weights: Tensor

    def __init__(self, stored_patches: Tensor) -> None:
        super().__init__()
        weights = torch.cat([-2 * stored_patches, stored_patches.square().sum(2, True)], 2)
        self.register_buffer("weights", weights.mT.contiguous())

    def forward(self, windows: Tensor) -> Tensor:
        patches = _extract_patches(windows)
        partial_distances = nn.functional.pad(patches, (0, 1), value=1.0) @ self.weights
        squared_distances = (partial_distances.amin(2) + patches.square().sum(2)).relu()
        # The floor also masks the rounding error of the matrix product.
        return (squared_distances / CELL_SIZE**2 + NOISE_FLOOR**2).sqrt().T.reshape(-1, *GRID_SHAPE)
