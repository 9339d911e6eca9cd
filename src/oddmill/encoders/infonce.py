"""Contrastive pretraining, which matches two corrupted views of each row within a batch."""

import torch
from torch import Tensor
from torch.nn import functional

from oddmill.encoders.base import Encoder
from oddmill.encoders.training import Network, mlp


def compute_info_nce_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Return InfoNCE (van den Oord et al. 2018) on the cosine similarity of two (n, p) views."""
    similarity = functional.normalize(first) @ functional.normalize(second).T / temperature
    return functional.cross_entropy(similarity, torch.arange(len(first), device=first.device))


def compute_vicreg_penalty(embeddings: Tensor) -> Tensor:
    """Return VICReg's variance and covariance terms (Bardes et al. 2022), weighted 25 to 1."""
    centred = embeddings - embeddings.mean(0)
    covariance = centred.T @ centred / max(len(centred) - 1, 1)
    variances = covariance.diagonal()
    variance_penalty = (1 - (variances + 1e-4).sqrt()).relu().mean()
    return (
        variance_penalty
        + (covariance.square().sum() - variances.square().sum()) / len(variances) / 25
    )


class InfoNCE(Encoder):
    """A view takes the fraction `swap` of a row's values from other rows, and adds `noise`."""

    def __init__(
        self,
        size: int = 32,
        hidden: int = 128,
        temperature: float = 0.2,
        noise: float = 0.1,
        swap: float = 0.1,
        steps: int = 200,
        batch_size: int = 128,
        learning_rate: float = 4e-3,
        seed: int = 0,
    ) -> None:
        self.size = size
        self.hidden = hidden
        self.temperature = temperature
        self.noise = noise
        self.swap = swap
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def network(self, width: int, anomalies: Tensor) -> Network:
        return _ContrastiveNetwork(width, self)


class _ContrastiveNetwork(Network):
    def __init__(self, width: int, encoder: InfoNCE) -> None:
        super().__init__()
        self.embed = mlp(width, encoder.hidden, encoder.size)
        self.temperature = encoder.temperature
        self.noise = encoder.noise
        self.swap = encoder.swap

    def forward(self, x: Tensor) -> Tensor:
        return self.embed(x)

    def loss(self, batch: Tensor) -> Tensor:
        repeated = batch.repeat(2, 1)
        shuffled = repeated[torch.randperm(len(repeated))]
        views = torch.where(torch.rand_like(repeated) < self.swap, shuffled, repeated)
        embeddings = self(views + self.noise * torch.randn_like(views))
        first, second = embeddings.chunk(2)
        return compute_info_nce_loss(first, second, self.temperature) + compute_vicreg_penalty(
            embeddings
        )
