"""Image encoders that need no training: the backbone's features, and raw pixels."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.tags import TaggedEstimator
from oddmill.modalities.image.estimators.convolutional import normalize_pixels


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class FrozenEncoder(TaggedEstimator):
    """An encoder without trainable parameters. A subclass implements `extract_patches`."""

    is_trainable = False

    def extract_patches(self, x: Tensor) -> Tensor:
        """Map the input `x` to (n, features, rows, columns)."""
        raise NotImplementedError

    def estimate_cost(self, rows: int, width: int) -> float:
        return 0.0

    def compute_embeddings(self, x: Tensor) -> Tensor:
        """Map the input `x` to (n, features)."""
        return self.extract_patches(x).mean((2, 3))

    @property
    def module_(self) -> nn.Module:
        return _FunctionModule(self.compute_embeddings)

    @property
    def patches_(self) -> nn.Module:
        return _FunctionModule(self.extract_patches)


class DeepBackboneEncoder(FrozenEncoder):
    """A deep layer's semantic features, of the image and of its transpose."""

    input_name = "patches"

    def extract_patches(self, x: Tensor) -> Tensor:
        return x[:, : 2 * int(x.shape[1]) // 3].float()


class ShallowBackboneEncoder(FrozenEncoder):
    """An early layer's texture features."""

    input_name = "patches"

    def extract_patches(self, x: Tensor) -> Tensor:
        return x[:, 2 * int(x.shape[1]) // 3 :].float()


class PixelEncoder(FrozenEncoder):
    """Average-pooled pixels."""

    input_name = "x"

    def estimate_cost(self, rows: int, width: int) -> float:
        """The cost is that of decoding each image."""
        return rows / 500

    def extract_patches(self, x: Tensor) -> Tensor:
        return functional.pixel_unshuffle(functional.avg_pool2d(normalize_pixels(x), 2), 4)

    def compute_embeddings(self, x: Tensor) -> Tensor:
        return functional.avg_pool2d(normalize_pixels(x), 16).flatten(1)
