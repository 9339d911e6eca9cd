"""Each patch's Mahalanobis distance, as in PaDiM (Defard et al. 2021) with one covariance."""

import torch
from torch import Tensor, nn

from oddmill.modalities.image.estimators.patch_detector import PatchDetector


class PatchMahalanobis(PatchDetector):
    """`ridge` regularises the covariance, as a fraction of the mean variance."""

    def __init__(self, ridge: float = 0.05, max_patches: int = 16_384, seed: int = 0) -> None:
        self.ridge = ridge
        self.max_patches = max_patches
        self.seed = seed

    def build(self, patches: Tensor, image_indices: Tensor) -> nn.Module:
        variances, axes = torch.linalg.eigh((patches.T @ patches).double() / len(patches))
        return _MahalanobisDistance(
            (axes / (variances + self.ridge * variances.mean()).sqrt()).float()
        )


class _MahalanobisDistance(nn.Module):
    axes: Tensor

    def __init__(self, axes: Tensor) -> None:
        super().__init__()
        self.register_buffer("axes", axes)

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.axes).square().sum(-1).sqrt()
