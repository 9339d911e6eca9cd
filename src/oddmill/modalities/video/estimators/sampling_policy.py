"""A small network that selects the sampling resolution and the scoring rate.

From three subsampled earlier frames, it predicts the change of each cell as the scale of a Laplace
distribution, whose entropy is the uncertainty map. That map and the subsampled newest frame
determine the level of each cell and the score interval. The loss trades the error of a level or
interval against its cost.
"""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.base import compute_effective_rank
from oddmill.encoders.devices import use_seed
from oddmill.encoders.training import Network, mlp
from oddmill.errors import SettingsError
from oddmill.modalities.video.adaptive import (
    BASE_INTERVAL_SECONDS,
    FINE_LEVEL,
    MAX_INTERVAL_EXPONENT,
    SAMPLED_PIXEL_INDICES,
    STILL_LEVEL,
    SamplingPlan,
    subsample_frames,
)
from oddmill.modalities.video.estimators.base import (
    CELL_SIZE,
    GRID_SHAPE,
    THUMBNAIL_HEIGHT,
    THUMBNAIL_WIDTH,
    BaseVideoEstimator,
    sample_by_motion,
)

_CELL_COUNT = GRID_SHAPE[0] * GRID_SHAPE[1]
# The fraction of a window's pixels that each level reads.
_PIXEL_FRACTIONS = (7 / 64, 1 / 4, 1)
# In gray levels: the compression noise, and the smallest change that counts as sudden.
_NOISE_LEVEL = 2.0
_SUDDEN_CHANGE_LEVEL = 16.0
# At a penalty of 1: the cost of a full-resolution cell, and of one score per second.
_PIXEL_COST = 3.0
_SCORING_COST = 0.18
_COMPRESSION_WEIGHT = 0.5


class SamplingPolicyNetwork(Network):
    """`forward` takes subsampled frames (n, 4, 10, 16), and `loss` takes full windows."""

    around: Tensor
    shares: Tensor

    def __init__(self, penalty: float, bottleneck: float) -> None:
        super().__init__()
        self.penalty = penalty
        self.bottleneck = bottleneck
        # The attribute names are keys of stored weights. The three heads output the change scale,
        # the level logits and the score interval. `habits` is a per-cell bias.
        self.expect = mlp(3, 8, 1)
        self.choose = mlp(2, 8, 3)
        self.hurry = mlp(2, 8, 1)
        self.habits = nn.Parameter(torch.zeros(_CELL_COUNT))
        self.critic = nn.ModuleList(
            nn.Linear(THUMBNAIL_HEIGHT * THUMBNAIL_WIDTH, 32) for _ in range(2)
        )
        cells = torch.eye(_CELL_COUNT).reshape(_CELL_COUNT, 1, *GRID_SHAPE)
        self.register_buffer("around", functional.avg_pool2d(cells, 3, 1, 1).flatten(1), False)
        self.register_buffer("shares", torch.tensor(_PIXEL_FRACTIONS), persistent=False)

    def estimate_change(self, changes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log of the predicted change, and the largest observed change, both (n, 40)."""
        oldest, previous, newest = functional.max_pool2d(changes, 2).flatten(2).unbind(1)
        history = (
            torch.stack([oldest, previous, previous @ self.around], 2) + _NOISE_LEVEL
        ).log() - 1.5
        return self.expect(history.reshape(-1, 3)).reshape(-1, _CELL_COUNT) + self.habits, newest

    def compute_policy_outputs(self, log_scale: Tensor, newest: Tensor) -> tuple[Tensor, Tensor]:
        """Return the level logits (n * 40, 3), and the log of the seconds between scores (n,)."""
        inputs = log_scale.detach(), (newest + _NOISE_LEVEL).log() - 1.5
        level_logits = 3 * self.choose(torch.stack(inputs, 2).reshape(-1, 2))
        return level_logits, self.hurry(torch.stack([values.amax(1) for values in inputs], 1))[:, 0]

    def forward(self, subsampled_frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the fields of a `SamplingPlan`.

        Training data contains no sudden changes, so a fixed rule handles them: the fine level, and
        an immediate score.
        """
        changes = _compute_frame_differences(subsampled_frames)
        log_scale, newest = self.estimate_change(changes)
        levels, log_interval = self.compute_policy_outputs(log_scale, newest)
        is_sudden = _detect_sudden_changes(changes)
        levels = levels.argmax(1).reshape(-1, _CELL_COUNT).float().maximum(FINE_LEVEL * is_sudden)
        score_interval = (
            ((log_interval - math.log(BASE_INTERVAL_SECONDS)) / math.log(2))
            .round()
            .clamp(0, MAX_INTERVAL_EXPONENT)
        )
        uncertainty = log_scale + math.log(2 * math.e)
        return (
            uncertainty.reshape(-1, *GRID_SHAPE),
            levels.reshape(-1, *GRID_SHAPE),
            score_interval * (1 - is_sudden.amax(1)),
        )

    def loss(self, batch: Tensor) -> Tensor:
        changes = _compute_frame_differences(batch[:, :, 1::4, 1::4])
        log_scale, newest = self.estimate_change(changes)
        level_logits, log_interval = self.compute_policy_outputs(log_scale, newest)
        fine = functional.avg_pool2d(batch.float(), 2)
        coarse = batch.flatten(2)[:, :, torch.from_numpy(SAMPLED_PIXEL_INDICES)].float()
        change = functional.avg_pool2d(fine.diff(dim=1)[:, -1:].abs(), CELL_SIZE).flatten(1)
        nll = (change + 0.2) / log_scale.exp() + log_scale

        fine_motion = fine[:, :-1] - fine[:, -1:]
        coarse_motion = coarse[:, :-1] - coarse[:, -1:]
        level_errors = torch.stack(
            [
                _pool_excess_error(errors)
                for errors in (fine_motion, fine_motion - coarse_motion, 0 * fine_motion)
            ],
            2,
        )
        costs = level_errors.flatten(0, 1) + self.penalty * _PIXEL_COST * self.shares
        # The entropy term keeps all levels in use until the uncertainty map is learned.
        sampling_loss = (
            level_logits.softmax(1) * (costs + 0.01 * level_logits.log_softmax(1))
        ).sum(1)
        interval = log_interval.clamp(-4, 1.5).exp()
        # Scores are logarithmic, so a small change makes one stale nearly as fast as a large one.
        motion = level_errors[:, :, STILL_LEVEL].amax(1)
        staleness = motion / (motion + 0.3) * interval
        interval_loss = staleness + self.penalty * _SCORING_COST / interval
        loss = nll.mean() + sampling_loss.mean() + 4 * interval_loss.mean()
        if self.bottleneck:
            loss = loss + self.bottleneck * self._compute_bottleneck_loss(changes, fine, log_scale)
        return loss

    def _compute_bottleneck_loss(self, changes: Tensor, fine: Tensor, log_scale: Tensor) -> Tensor:
        """Return the information bottleneck term.

        A frame passes through a Gaussian channel whose gain is the resolution of each cell. The KL
        divergence from pure noise is an upper bound on the information retained about that frame.
        InfoNCE is a lower bound on the information about the next frame.
        """
        # The levels that the policy would select without the next frame.
        previous = self.estimate_change(changes.roll(1, 1))[1]
        gains = (
            self.compute_policy_outputs(log_scale, previous)[0].softmax(1) @ self.shares
        ).reshape(-1, 1, *GRID_SHAPE)
        current, following = ((fine[:, -2:] - fine.mean((0, 1))) / (4 * _NOISE_LEVEL)).split(1, 1)
        signal = (functional.interpolate(gains, scale_factor=CELL_SIZE) * current).flatten(1)
        codes = signal + torch.randn_like(signal), following.flatten(1)
        queries, keys = (
            functional.normalize(project(code))
            for project, code in zip(self.critic, codes, strict=True)
        )
        targets = torch.arange(len(fine), device=fine.device)
        contrastive_loss = functional.cross_entropy(queries @ keys.T / 0.1, targets)
        return _COMPRESSION_WEIGHT * signal.square().mean() / 2 + contrastive_loss


def _compute_frame_differences(subsampled_frames: Tensor) -> Tensor:
    subsampled_frames = subsampled_frames.float()
    return (subsampled_frames[:, 1:] - subsampled_frames[:, :-1]).abs()


def _detect_sudden_changes(changes: Tensor) -> Tensor:
    """Return 1 for each cell (n, 40) where a change far exceeds the earlier changes nearby."""
    oldest, previous, newest = changes.split(1, 1)
    excess = newest - 3 * functional.max_pool2d(oldest.maximum(previous), 3, 1, 1)
    return (functional.max_pool2d(excess, 2).flatten(1) > _SUDDEN_CHANGE_LEVEL).float()


def _pool_excess_error(errors: Tensor) -> Tensor:
    """Reduce errors (n, frames, 20, 32) to the mean excess over the noise per cell (n, 40)."""
    return functional.avg_pool2d(
        (errors.abs() - _NOISE_LEVEL).relu().mean(1, True), CELL_SIZE
    ).flatten(1)


class SamplingPolicy(BaseVideoEstimator):
    """Fits the policy network.

    A higher `penalty` reads fewer pixels. `bottleneck` weights the information bottleneck term.
    """

    input_name = "windows"
    is_pretrained = True

    def __init__(
        self,
        penalty: float = 1.5,
        bottleneck: float = 0.0,
        steps: int = 400,
        batch_size: int = 48,
        learning_rate: float = 3e-2,
        seed: int = 0,
    ) -> None:
        self.penalty = penalty
        self.bottleneck = bottleneck
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def fit(self, X: Any, y: Any = None) -> Self:
        for name in ("penalty", "bottleneck"):
            if not 0 <= (value := getattr(self, name)) <= 100:
                raise SettingsError(
                    f"training.methods.scout.{name} must be 0 to 100, got {value}",
                    code="invalid_setting",
                )
        x = sample_by_motion(self._select_normal_windows(X, y), self.seed)
        self.module_ = self.trained(self._build_network, x)
        maps = self.compute_plan(x[:1_024].numpy()).uncertainty
        self.effective_rank_ = compute_effective_rank(torch.from_numpy(maps).flatten(1))
        return self

    @torch.no_grad()
    def compute_plan(self, windows: np.ndarray) -> SamplingPlan:
        return SamplingPlan(
            *(part.numpy() for part in self.module_(torch.from_numpy(subsample_frames(windows))))
        )

    def load_weights(self, weights: dict[str, np.ndarray]) -> Self:
        with use_seed(0):
            self.module_ = self._build_network().eval().requires_grad_(False)
        self.module_.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return self

    def _build_network(self) -> SamplingPolicyNetwork:
        return SamplingPolicyNetwork(self.penalty, self.bottleneck)
