"""Rotation prediction (Gidaris et al. 2018): classify a rotation by a multiple of 90 degrees."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.training import Network
from oddmill.modalities.image.estimators.convolutional import (
    ImageEncoder,
    ImageNetwork,
    augment_images,
)


class RotationEncoder(ImageEncoder):
    """The embedding is the input of the classifier. Images must be square."""

    def __init__(
        self,
        size: int = 32,
        steps: int = 120,
        batch_size: int = 8,
        learning_rate: float = 4e-3,
        seed: int = 0,
    ) -> None:
        self.size = size
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def network(self, width: int, anomalies: Tensor) -> Network:
        return _RotationNetwork(width, self.size)


class _RotationNetwork(ImageNetwork):
    def __init__(self, channels: int, size: int) -> None:
        super().__init__(channels, size)
        self.classify = nn.Linear(size, 4)

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self.trunk(x), 0.1)

    def loss(self, batch: Tensor) -> Tensor:
        views = augment_images(batch)
        rotated = torch.cat([views.rot90(turns, (2, 3)) for turns in range(4)])
        targets = torch.arange(4, device=batch.device).repeat_interleave(len(batch))
        return functional.cross_entropy(self.classify(self(rotated)), targets)
