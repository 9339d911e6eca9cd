"""Internal contrastive learning (Shenkar and Wolf 2022).

A window of a row's columns should match its complement in that row better than the negatives do.
The networks of all column permutations are trained together, as one batch of weights.

Shapes: p permutations, m windows, n rows, e embedding dimensions.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.detectors.base import Detector
from oddmill.encoders.training import Network

_MAX_WINDOWS = 24
_STORED_NEGATIVES = 64


def compute_window_losses(complements: Tensor, windows: Tensor, temperature: float) -> Tensor:
    """Return losses (p, n, m) whose negatives are the row's other windows.

    `complements` and `windows` are embeddings of shape (p, m, n, e).
    """
    similarity = complements.transpose(1, 2) @ windows.permute(0, 2, 3, 1) / temperature
    return similarity.logsumexp(3) - (complements * windows).sum(3).transpose(1, 2) / temperature


def compute_row_losses(
    complements: Tensor, windows: Tensor, negative_windows: Tensor, temperature: float
) -> Tensor:
    """Return losses (p, n, m) whose negatives are the same window of r other rows.

    `negative_windows` are the embeddings of those, of shape (p, m, r, e).
    """
    positive = (complements * windows).sum(3, keepdim=True) / temperature
    similarity = torch.cat(
        [positive, complements @ negative_windows.transpose(2, 3) / temperature], 3
    )
    return (similarity.logsumexp(3) - positive[..., 0]).transpose(1, 2)


class ICL(Detector):
    """Scores a row by its loss. `negatives` is "windows", as in the paper, or "rows"."""

    def __init__(
        self,
        negatives: str = "windows",
        permutations: int | None = None,
        hidden: int = 32,
        temperature: float = 0.01,
        steps: int = 150,
        batch_size: int = 64,
        learning_rate: float = 2e-3,
        seed: int = 0,
    ) -> None:
        self.negatives = negatives
        self.permutations = permutations
        self.hidden = hidden
        self.temperature = temperature
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return self.steps * (6e-3 + width * 2e-5)

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        if self.negatives not in ("windows", "rows"):
            raise ValueError(f"negatives must be 'windows' or 'rows', got {self.negatives!r}")
        permutation_count = self.permutations or int(100 / (math.log(len(x)) + x.shape[1])) + 1
        network = self.trained(lambda: _ContrastiveNetwork(x, permutation_count, self), x)
        if self.negatives == "rows":
            network.negative_windows = network.embed(network.stored)[1]
        return network


class _BatchedMLP(nn.Module):
    """One small network per permutation: (p, m, n, inputs) -> unit vectors (p, m, n, hidden)."""

    def __init__(self, permutations: int, windows: int, input_size: int, hidden: int) -> None:
        super().__init__()

        def create_weights(fan_in: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(permutations, fan_in, hidden) / fan_in**0.5)

        self.first = create_weights(input_size)
        self.second = create_weights(hidden)
        self.bias = create_weights(1)
        # Each window position has its own batch statistics.
        self.norm = nn.BatchNorm1d(permutations * windows, affine=False, momentum=0.2)
        self.shape = (permutations, windows)

    def forward(self, x: Tensor) -> Tensor:
        permutations, windows = self.shape
        activations = functional.leaky_relu(
            torch.baddbmm(self.bias, x.flatten(1, 2), self.first), 0.2
        )
        activations = activations.reshape(1, permutations * windows, -1)
        if self.training:
            activations = self.norm(activations)
        else:
            # Explicit, because the exporter cannot infer the number of channels here.
            mean = self.norm.get_buffer("running_mean")[:, None]
            variance = self.norm.get_buffer("running_var")[:, None]
            activations = (activations - mean) * (variance + self.norm.eps).rsqrt()
        activations = activations.reshape(permutations, -1, self.second.shape[1]) @ self.second
        activations = activations.reshape(permutations, windows, -1, self.second.shape[2])
        return _normalize_axis(_normalize_axis(activations, 1), 3)


def _normalize_axis(x: Tensor, axis: int) -> Tensor:
    return x * (x.square().sum(axis, keepdim=True) + 1e-8).rsqrt()


class _ContrastiveNetwork(Network):
    inside: Tensor
    outside: Tensor
    stored: Tensor

    def __init__(self, x: Tensor, permutations: int, detector: ICL) -> None:
        super().__init__()
        # Fewer than three columns are repeated, so that there are several windows to contrast.
        width = max(x.shape[1], 3)
        window_size = 1 if width < 4 else 2 if width <= 40 else 10 if width <= 160 else width - 150
        starts = torch.linspace(
            0, width - window_size, min(width - window_size + 1, _MAX_WINDOWS)
        ).round()
        is_in_window = (torch.arange(width) >= starts[:, None]) & (
            torch.arange(width) < starts[:, None] + window_size
        )
        orders = torch.stack([torch.randperm(width) % x.shape[1] for _ in range(permutations)])
        columns = orders[:, None].expand(-1, len(starts), -1)
        self.register_buffer(
            "inside", columns[:, is_in_window].reshape(permutations, len(starts), -1)
        )
        self.register_buffer(
            "outside", columns[:, ~is_in_window].reshape(permutations, len(starts), -1)
        )
        self.register_buffer("stored", x[torch.randperm(len(x))[:_STORED_NEGATIVES]])
        self.rest = _BatchedMLP(permutations, len(starts), width - window_size, detector.hidden)
        self.window = _BatchedMLP(permutations, len(starts), window_size, detector.hidden)
        self.negatives = detector.negatives
        self.temperature = detector.temperature
        self.negative_windows: Tensor | None = None

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        columns = x.T
        complements = columns[self.outside].transpose(2, 3)
        windows = columns[self.inside].transpose(2, 3)
        return self.rest(complements), self.window(windows)

    def compute_losses(self, x: Tensor, negative_windows: Tensor | None) -> Tensor:
        complements, windows = self.embed(x)
        if self.negatives == "windows":
            return compute_window_losses(complements, windows, self.temperature)
        # In training, the negatives come from the batch.
        return compute_row_losses(
            complements,
            windows,
            windows if negative_windows is None else negative_windows,
            self.temperature,
        )

    def loss(self, batch: Tensor) -> Tensor:
        return self.compute_losses(batch, None).mean()

    def forward(self, x: Tensor) -> Tensor:
        return (self.compute_losses(x, self.negative_windows).mean(2).mean(0) + 0.01).log()
