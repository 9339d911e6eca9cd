"""A compact patch memory, after PatchCore (Roth et al. 2022).

It stores the centroids of clusters of patches. PatchCore's coreset stores the most distant patches,
which are the defects if the training images contain any.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from oddmill.modalities.image.estimators.patch_detector import PatchDetector

_KMEANS_ITERATIONS = 3
_MIN_PATCHES_PER_CENTROID = 12


class PatchMemory(PatchDetector):
    """Scores a patch by its distance to the nearest centroid, averaged over memories of `sizes`.

    A small memory is robust to noise, and a large one covers rare normal patches.
    """

    def __init__(
        self, sizes: Sequence[int] = (32, 256, 1_024), max_patches: int = 16_384, seed: int = 0
    ) -> None:
        self.sizes = sizes
        self.max_patches = max_patches
        self.seed = seed

    def estimate_cost(self, rows: int, width: int) -> float:
        return super().estimate_cost(rows, width) + sum(self.sizes) / 1_000

    def build(self, patches: Tensor, image_indices: Tensor) -> nn.Module:
        order = torch.randperm(len(patches), generator=torch.Generator().manual_seed(self.seed))
        max_size = max(len(patches) // _MIN_PATCHES_PER_CENTROID, 1)
        initial_centres = [patches[order[: min(size, max_size)]] for size in self.sizes]
        return _NearestCentroidDistance(
            [_fit_centroids(patches, image_indices, initial) for initial in initial_centres]
        )


def _fit_centroids(patches: Tensor, image_indices: Tensor, centres: Tensor) -> Tensor:
    """Run k-means from `centres`. Drop centroids that only one image uses, as possible defects."""
    for _ in range(_KMEANS_ITERATIONS):
        norms = centres.square().sum(1)
        nearest = torch.cat(
            [
                torch.addmm(norms, chunk, centres.T, alpha=-2).argmin(1)
                for chunk in patches.split(1_024)
            ]
        )
        counts = nearest.bincount(minlength=len(centres))[:, None]
        centres = torch.zeros_like(centres).index_add_(0, nearest, patches) / counts.clamp(min=1)
    pairs = (image_indices * len(centres) + nearest).unique()
    image_counts = (pairs % len(centres)).bincount(minlength=len(centres))
    return centres[image_counts >= min(image_counts.max().item(), 2)]


class _NearestCentroidDistance(nn.Module):
    doubled: Tensor
    norms: Tensor

    def __init__(self, memories: list[Tensor]) -> None:
        super().__init__()
        self.sizes = [len(memory) for memory in memories]
        centres = torch.cat(memories)
        self.register_buffer("doubled", -2 * centres.T.contiguous())
        self.register_buffer("norms", centres.square().sum(1))

    def forward(self, x: Tensor) -> Tensor:
        chunks = (x @ self.doubled + self.norms).split(self.sizes, -1)
        squared_distances = torch.stack([chunk.amin(-1) for chunk in chunks]) + x.square().sum(-1)
        return squared_distances.clamp(min=0).sqrt().mean(0)
