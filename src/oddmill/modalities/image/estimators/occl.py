"""The one-class contrastive loss on a CNN, for images with any number of channels."""

import torch
from torch import Tensor

from oddmill.encoders.occl import OneClassLoss
from oddmill.encoders.training import Network
from oddmill.modalities.image.estimators.convolutional import (
    ImageEncoder,
    ImageNetwork,
    augment_images,
)


class ImageOCCL(ImageEncoder):
    """Trains on labelled anomalies. `mix` is the weight of the one-class loss against BCE."""

    needs_labels = True
    allows_rank_one = True

    def __init__(
        self,
        size: int = 10,
        margin: float = 3.0,
        mix: float = 0.5,
        steps: int = 120,
        batch_size: int = 12,
        learning_rate: float = 4e-3,
        seed: int = 0,
    ) -> None:
        self.size = size
        self.margin = margin
        self.mix = mix
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def network(self, width: int, anomalies: Tensor) -> Network:
        return _OneClassNetwork(width, anomalies, self)


class _OneClassNetwork(ImageNetwork):
    anomalies: Tensor

    def __init__(self, channels: int, anomalies: Tensor, encoder: ImageOCCL) -> None:
        super().__init__(channels, encoder.size)
        self.one_class_loss = OneClassLoss(encoder.size, encoder.margin, encoder.mix)
        self.register_buffer("anomalies", anomalies, persistent=False)

    def loss(self, batch: Tensor) -> Tensor:
        indices = torch.randint(len(self.anomalies), (max(len(batch) // 2, 1),))
        images = torch.cat([batch, self.anomalies[indices]])
        # No cropping, which could remove the defect.
        return self.one_class_loss(self(augment_images(images, crop=1)), len(batch))
