"""The CNN and the base class of encoders that are trained on the user's images."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.base import Encoder
from oddmill.encoders.devices import use_seed
from oddmill.encoders.estimator import run_in_chunks
from oddmill.encoders.training import Network
from oddmill.errors import TrainingError


def _make_downsampling_block(
    in_channels: int, out_channels: int, kernel_size: int = 3
) -> nn.Sequential:
    padding = (kernel_size - 1) // 2
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, 2, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.LeakyReLU(0.1))


class ConvolutionalTrunk(nn.Module):
    """(n, channels, h, w) in [0, 255] -> (n, size). h and w are multiples of 32."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            _make_downsampling_block(channels, 16, 4), _make_downsampling_block(16, 32)
        )
        self.middle = _make_downsampling_block(32, 64)
        self.coarse = nn.Sequential(
            _make_downsampling_block(64, 64),
            _make_downsampling_block(64, 64),
            nn.AdaptiveAvgPool2d(1),
        )
        self.embed = nn.Linear(64, size)

    def forward(self, x: Tensor) -> Tensor:
        return self.embed(self.coarse(self.middle(self.fine(normalize_pixels(x)))).flatten(1))

    def extract_patches(self, x: Tensor) -> Tensor:
        """Return the feature map, of shape (n, 96, h / 8, w / 8)."""
        fine = self.fine(normalize_pixels(x))
        return torch.cat([functional.avg_pool2d(fine, 2), self.middle(fine)], 1)


def normalize_pixels(x: Tensor) -> Tensor:
    """Scale pixels from [0, 255] to [-2, 2)."""
    return x.float() / 64 - 2


def augment_images(x: Tensor, crop: float = 0.75) -> Tensor:
    """Crop each image at random to the fraction `crop` of each side, and jitter its brightness."""
    height, width = (int(crop * side) // 32 * 32 or side for side in x.shape[2:])
    tops = torch.randint(x.shape[2] - height + 1, (len(x),))
    lefts = torch.randint(x.shape[3] - width + 1, (len(x),))
    crops = [
        image[:, top : top + height, left : left + width]
        for image, top, left in zip(x, tops, lefts, strict=True)
    ]
    jitter = torch.randn(2, len(x), 1, 1, 1, device=x.device)
    return torch.stack(crops) * (1 + 0.1 * jitter[0]) + 6 * jitter[1]


class ImageNetwork(Network):
    """A `trunk` that computes the embedding. Subclasses add the head of their pretext task."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.trunk = ConvolutionalTrunk(channels, size)

    def forward(self, x: Tensor) -> Tensor:
        return self.trunk(x)


class ImageEncoder(Encoder):
    """Maps (n, channels, h, w) images in [0, 255] to embeddings, and `patches_` to feature maps.

    A subclass implements `network`, whose `width` is the number of channels.
    """

    input_name = "x"
    max_training_rows = 512

    def estimate_cost(self, rows: int, width: int) -> float:
        return 0.035 * self.steps

    def fit(self, X: Any, y: Any = None) -> Self:
        x = torch.tensor(np.asarray(X))
        if x.ndim != 4 or x.shape[2] % 32 or x.shape[3] % 32:
            raise TrainingError(
                "X must have shape (n, channels, h, w), with h and w multiples of 32, got"
                f" {tuple(x.shape)}",
                code="invalid_shape",
            )
        normal, anomalies = self._split_by_label(x, y)
        # With the default number of held-out rows, validation would take longer than training.
        self._set_network(
            self.trained(lambda: self.network(x.shape[1], anomalies), normal, max_holdout_rows=24)
        )
        sample = normal[:128]
        thumbnails = functional.adaptive_avg_pool2d(sample.float(), 4).flatten(1)
        self.effective_rank_ = self._check_collapse(thumbnails, run_in_chunks(self.module_, sample))
        return self

    def transform(self, X: Any) -> np.ndarray:
        return run_in_chunks(self.module_, torch.tensor(np.asarray(X))).numpy()

    def load_weights(self, weights: dict[str, np.ndarray]) -> Self:
        channels = weights["trunk.fine.0.0.weight"].shape[1]
        with use_seed(0):
            network = self.network(channels, torch.empty(0))
        network.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        self._set_network(network.eval().requires_grad_(False))
        return self

    def _set_network(self, network: Any) -> None:
        self.module_ = network
        self.patches_ = _PatchExtractor(network.trunk).eval()


class _PatchExtractor(nn.Module):
    def __init__(self, trunk: ConvolutionalTrunk) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, x: Tensor) -> Tensor:
        return self.trunk.extract_patches(x)
