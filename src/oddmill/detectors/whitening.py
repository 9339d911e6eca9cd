"""The Mahalanobis distance, which several detectors share."""

import torch
from torch import Tensor, nn

from oddmill.encoders.devices import use_seed

_MAX_AXES = 512


class Mahalanobis(nn.Module):
    """(n, d) -> (n,): squared distance under the covariance (1 - shrink) C + ridge I.

    C is the covariance of `x`. Above 512 columns only its leading axes are stored, and the
    remaining axes share their mean variance.
    """

    mean: Tensor
    axes: Tensor
    leading: Tensor

    def __init__(self, x: Tensor, ridge: float, shrink: float = 0.0) -> None:
        super().__init__()
        self.row_count, width = x.shape
        centred = x - x.mean(0)
        if width <= _MAX_AXES:
            variances, axes = torch.linalg.eigh((centred.T @ centred).double() / self.row_count)
            self.residual_precision = 0.0
        else:
            with use_seed(0):
                _, singular_values, axes = torch.svd_lowrank(centred, min(128, self.row_count // 2))
            variances = singular_values.square() / self.row_count
            residual_variance = (centred.square().sum() / self.row_count - variances.sum()) / (
                width - len(singular_values)
            )
            self.residual_precision = 1 / ((1 - shrink) * max(residual_variance.item(), 0) + ridge)
        precisions = 1 / ((1 - shrink) * variances.clamp(min=0) + ridge)
        self.register_buffer("mean", x.mean(0))
        self.register_buffer("axes", (axes * precisions.sqrt()).float().contiguous())
        self.register_buffer("leading", (axes * precisions.rsqrt()).float().T.contiguous())

    def forward(self, x: Tensor) -> Tensor:
        centred = x - self.mean
        whitened = centred @ self.axes
        squared_distances = whitened.square().sum(1)
        if self.residual_precision:
            squared_distances = squared_distances + self.residual_precision * (
                centred - whitened @ self.leading
            ).square().sum(1)
        return squared_distances

    def compute_leave_one_out(self, squared_distances: Tensor) -> Tensor:
        """Convert training rows' `squared_distances` to leave-one-out ones (Sherman-Morrison)."""
        return (
            squared_distances
            if self.residual_precision
            else squared_distances / (1 - squared_distances / self.row_count).clamp(min=1e-3)
        )


def compute_log_distance(squared_distances: Tensor) -> Tensor:
    """Return the logarithm of the distances, with an offset that keeps it finite at zero."""
    return (squared_distances + 0.01).log() / 2
