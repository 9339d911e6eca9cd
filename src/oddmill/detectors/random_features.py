"""Mahalanobis distance in the nonlinear features of one frozen random layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.detectors.base import Detector
from oddmill.detectors.search import sample_rows
from oddmill.detectors.whitening import Mahalanobis, compute_log_distance


class RandomFeatures(Detector):
    """Half of the `units` are standardised within each row, and half over the training rows."""

    def __init__(self, units: int = 256, ridge: float = 0.01, seed: int = 0) -> None:
        self.units = units
        self.ridge = ridge
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return 0.02 + min(row_count, 20_000) * self.units * (self.units + width) * 8e-11

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        return _RandomLayer(sample_rows(x, 20_000, self.seed), self)

    def score_out_of_sample(self, core: nn.Module, x: Tensor) -> Tensor:
        assert isinstance(core, _RandomLayer)
        return compute_log_distance(
            core.distance.compute_leave_one_out(core.distance(core.compute_features(x)))
        )


class _RandomLayer(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, x: Tensor, detector: RandomFeatures) -> None:
        super().__init__()
        width = x.shape[1]
        self.half_units = detector.units // 2
        generator = torch.Generator().manual_seed(detector.seed)
        parameters = (
            2 * torch.rand(width + 1, detector.units, generator=generator) - 1
        ) / width**0.5
        weight = parameters[:-1]
        bias = parameters[-1]
        # The training statistics are folded into the second half's weights.
        second_half = slice(self.half_units, None)
        preactivations = x @ weight[:, second_half]
        weight[:, second_half] /= preactivations.std(0) + 1e-5
        bias[second_half] = -preactivations.mean(0) / (preactivations.std(0) + 1e-5)
        self.register_buffer("weight", weight.clone())
        self.register_buffer("bias", bias.clone())
        self.distance = Mahalanobis(self.compute_features(x), detector.ridge)

    def compute_features(self, x: Tensor) -> Tensor:
        preactivations = torch.addmm(self.bias, x, self.weight)
        first_half = functional.layer_norm(preactivations[:, : self.half_units], (self.half_units,))
        return functional.leaky_relu(
            torch.cat([first_half, preactivations[:, self.half_units :]], 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return compute_log_distance(self.distance(self.compute_features(x)))
