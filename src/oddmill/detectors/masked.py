"""Masked prediction: the error in predicting masked columns from the other columns."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.detectors.base import Detector
from oddmill.encoders.training import Network


class MaskedPrediction(Detector):
    """Partitions the columns into at most `groups` groups, and masks each group in turn."""

    def __init__(
        self,
        groups: int = 8,
        hidden: int = 64,
        steps: int = 300,
        batch_size: int = 96,
        learning_rate: float = 6e-3,
        seed: int = 0,
    ) -> None:
        self.groups = groups
        self.hidden = hidden
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return self.steps * (1e-3 + width * 1e-5)

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        network = self.trained(lambda: MaskedNetwork(x.shape[1], self.groups, self.hidden), x)
        squared_errors = torch.cat(
            [network.compute_residuals(rows).square() for rows in x[:4096].split(512)]
        )
        network.weights.copy_(1 / (squared_errors.mean(0) + 0.01) / x.shape[1])
        return network


class MaskedNetwork(Network):
    """Predicts each group of columns. The buffer `hidden` (groups, d) holds the masks."""

    hidden: Tensor
    weights: Tensor

    def __init__(self, width: int, groups: int, hidden_size: int) -> None:
        super().__init__()
        groups = min(groups, width)
        self.register_buffer("hidden", functional.one_hot(torch.randperm(width) % groups).T.float())
        self.register_buffer("weights", torch.ones(width))
        self.first = nn.Linear(width, hidden_size)
        self.second = nn.Linear(hidden_size, hidden_size)
        self.last = nn.Linear(hidden_size, width)
        self.which = nn.Parameter(torch.randn(groups, hidden_size) / 2)

    def compute_residuals(self, x: Tensor) -> Tensor:
        """(n, d) -> (n, d): each value minus its prediction from the other groups."""
        activations = functional.leaky_relu(self.first(x[:, None] * (1 - self.hidden)) + self.which)
        activations = activations + functional.leaky_relu(self.second(activations))
        return x - (self.last(activations) * self.hidden).sum(1)

    def loss(self, batch: Tensor) -> Tensor:
        return functional.huber_loss(self.compute_residuals(batch), torch.zeros_like(batch))

    def forward(self, x: Tensor) -> Tensor:
        return (self.compute_residuals(x).square() @ self.weights + 1e-3).log() / 2
