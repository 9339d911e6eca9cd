"""Contrastive pretraining on images."""

from torch import Tensor

from oddmill.encoders.infonce import compute_info_nce_loss, compute_vicreg_penalty
from oddmill.encoders.training import Network
from oddmill.modalities.image.estimators.convolutional import (
    ImageEncoder,
    ImageNetwork,
    augment_images,
)


class ImageInfoNCE(ImageEncoder):
    """Trains with InfoNCE, where two random crops of one image are a positive pair."""

    def __init__(
        self,
        size: int = 32,
        temperature: float = 0.2,
        steps: int = 120,
        batch_size: int = 16,
        learning_rate: float = 4e-3,
        seed: int = 0,
    ) -> None:
        self.size = size
        self.temperature = temperature
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def network(self, width: int, anomalies: Tensor) -> Network:
        return _ContrastiveNetwork(width, self.size, self.temperature)


class _ContrastiveNetwork(ImageNetwork):
    def __init__(self, channels: int, size: int, temperature: float) -> None:
        super().__init__(channels, size)
        self.temperature = temperature

    def loss(self, batch: Tensor) -> Tensor:
        embeddings = self(augment_images(batch.repeat(2, 1, 1, 1)))
        first, second = embeddings.chunk(2)
        contrastive_loss = compute_info_nce_loss(first, second, self.temperature)
        return contrastive_loss + compute_vicreg_penalty(embeddings)
