"""A convolutional autoencoder, whose bottleneck is the embedding."""

from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.training import Network
from oddmill.modalities.image.estimators.convolutional import (
    ImageEncoder,
    ImageNetwork,
    normalize_pixels,
)

_RECONSTRUCTION_SIZE = 32


class ImageAutoencoder(ImageEncoder):
    """Reconstructs the image at 32 by 32 pixels, since the embedding is too small for more."""

    def __init__(
        self,
        size: int = 32,
        steps: int = 120,
        batch_size: int = 16,
        learning_rate: float = 4e-3,
        seed: int = 0,
    ) -> None:
        self.size = size
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def network(self, width: int, anomalies: Tensor) -> Network:
        return _AutoencoderNetwork(width, self.size)


class _AutoencoderNetwork(ImageNetwork):
    def __init__(self, channels: int, size: int) -> None:
        super().__init__(channels, size)
        self.decode = nn.Sequential(
            nn.Linear(size, 32 * 4 * 4),
            nn.Unflatten(1, (32, 4, 4)),
            *_make_upsampling_layers(32, 32),
            *_make_upsampling_layers(32, 16),
            *_make_upsampling_layers(16, channels),
        )

    def loss(self, batch: Tensor) -> Tensor:
        target = functional.adaptive_avg_pool2d(normalize_pixels(batch), _RECONSTRUCTION_SIZE)
        return functional.mse_loss(self.decode(self(batch)), target)


def _make_upsampling_layers(in_channels: int, out_channels: int) -> tuple[nn.Module, nn.Module]:
    return nn.LeakyReLU(0.1), nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1)
