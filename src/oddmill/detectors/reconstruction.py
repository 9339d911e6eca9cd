"""An autoencoder's reconstruction error."""

from torch import Tensor, nn

from oddmill.detectors.base import Detector
from oddmill.encoders.autoencoder import AutoencoderNetwork


class Reconstruction(Detector):
    """Scores a row by its reconstruction error.

    Even with a wide code, the error is low only near the training distribution. With `hidden=0` and
    a `size` below the number of columns, it equals the error of PCA.
    """

    def __init__(
        self,
        size: int = 32,
        hidden: int = 128,
        steps: int = 400,
        batch_size: int = 128,
        learning_rate: float = 6e-3,
        seed: int = 0,
    ) -> None:
        self.size = size
        self.hidden = hidden
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return self.steps * (5e-4 + width * 4e-6)

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        return _LogError(
            self.trained(lambda: AutoencoderNetwork(x.shape[1], self.size, self.hidden), x)
        )


class _LogError(nn.Module):
    def __init__(self, network: AutoencoderNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return (self.network.compute_reconstruction_error(x) + 1e-4).log() / 2
