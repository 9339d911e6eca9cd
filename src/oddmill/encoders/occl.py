"""One-class contrastive loss with BCE (George and Marcel 2020).

The loss minimises the distance of normal rows to one centre, and keeps known anomalies beyond a
margin. The classifier is discarded after training. A GMM on the normal rows' embeddings then also
detects anomaly types that were absent from training.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.base import Encoder
from oddmill.encoders.training import Network, mlp


def compute_occl_loss(
    embeddings: Tensor, centre: Tensor, is_normal: Tensor, margin: float
) -> Tensor:
    """Return the loss of `embeddings` (n, p), given `centre` (p,) and the mask `is_normal`."""
    distance = ((embeddings - centre).square().sum(1) + 1e-12).sqrt()
    return torch.where(is_normal, distance, (margin - distance).relu()).square().mean() / 2


class OCCL(Encoder):
    """`mix` is the weight of the one-class loss against BCE."""

    needs_labels = True
    allows_rank_one = True

    def __init__(
        self,
        size: int = 10,
        hidden: int = 64,
        margin: float = 3.0,
        mix: float = 0.5,
        steps: int = 300,
        batch_size: int = 128,
        learning_rate: float = 3e-3,
        seed: int = 0,
    ) -> None:
        self.size = size
        self.hidden = hidden
        self.margin = margin
        self.mix = mix
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def network(self, width: int, anomalies: Tensor) -> Network:
        return _OneClassNetwork(width, anomalies, self)


class OneClassLoss(nn.Module):
    """The loss of (n, size) embeddings: first `normal_count` normal rows, then anomalies."""

    centre: Tensor

    def __init__(self, size: int, margin: float, mix: float) -> None:
        super().__init__()
        self.classify = nn.Linear(size, 1)
        self.margin = margin
        self.one_class_weight = mix
        self.register_buffer("centre", torch.zeros(size))

    def forward(self, embeddings: Tensor, normal_count: int) -> Tensor:
        is_normal = torch.arange(len(embeddings), device=embeddings.device) < normal_count
        if self.training:
            self.centre.lerp_(embeddings[:normal_count].detach().mean(0), 0.1)
        logits = self.classify(embeddings)[:, 0]
        bce = functional.binary_cross_entropy_with_logits(logits, is_normal.float())
        one_class = compute_occl_loss(embeddings, self.centre, is_normal, self.margin)
        return (1 - self.one_class_weight) * bce + self.one_class_weight * one_class


class _OneClassNetwork(Network):
    anomalies: Tensor

    def __init__(self, width: int, anomalies: Tensor, encoder: OCCL) -> None:
        super().__init__()
        self.embed = mlp(width, encoder.hidden, encoder.size)
        self.one_class_loss = OneClassLoss(encoder.size, encoder.margin, encoder.mix)
        self.register_buffer("anomalies", anomalies, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.embed(x.clamp(-20, 20))

    def loss(self, batch: Tensor) -> Tensor:
        anomalies = self.anomalies[torch.randint(len(self.anomalies), (max(len(batch) // 2, 1),))]
        # Jitter prevents the memorisation of a small set of anomalies.
        jitter = torch.randn_like(anomalies) / len(self.anomalies) ** 0.5
        return self.one_class_loss(self(torch.cat([batch, anomalies + jitter])), len(batch))
