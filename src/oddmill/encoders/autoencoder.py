"""An autoencoder, whose bottleneck is the embedding."""

from torch import Tensor

from oddmill.encoders.base import Encoder
from oddmill.encoders.training import Network, mlp


class Autoencoder(Encoder):
    """`size` defaults to half the number of columns, at most 16. With `hidden=0` it is linear."""

    def __init__(
        self,
        size: int | None = None,
        hidden: int = 64,
        steps: int = 200,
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

    def network(self, width: int, anomalies: Tensor) -> Network:
        return AutoencoderNetwork(width, self.size, self.hidden)


class AutoencoderNetwork(Network):
    """A symmetric autoencoder. `forward` returns the code."""

    def __init__(self, width: int, size: int | None, hidden: int) -> None:
        super().__init__()
        widths = [width, *([hidden] if hidden else []), size or min(max(width // 2, 1), 16)]
        self.encode = mlp(*widths)
        self.decode = mlp(*reversed(widths))

    def forward(self, x: Tensor) -> Tensor:
        return self.encode(x)

    def compute_reconstruction_error(self, x: Tensor) -> Tensor:
        """(n, d) -> (n,): the mean squared error of each row's reconstruction."""
        return (self.decode(self.encode(x)) - x).square().mean(1)

    def loss(self, batch: Tensor) -> Tensor:
        return self.compute_reconstruction_error(batch).mean()
