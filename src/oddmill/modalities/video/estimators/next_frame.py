"""A self-supervised encoder that predicts each frame by warping the previous one.

CNN features feed an SRNN (Fraccaro et al. 2016) with one latent per cell of a 5 x 8 grid. The
latent encodes the displacement of its cell and the expected prediction error.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.encoders.base import compute_effective_rank
from oddmill.encoders.devices import use_seed
from oddmill.encoders.estimator import run_in_chunks
from oddmill.encoders.srnn import SRNN, DiagonalGaussian
from oddmill.encoders.training import Network
from oddmill.errors import TrainingError
from oddmill.modalities.video.estimators.base import (
    CELL_SIZE,
    GRID_SHAPE,
    NOISE_FLOOR,
    THUMBNAIL_HEIGHT,
    THUMBNAIL_WIDTH,
    BaseVideoEstimator,
    PCAProjection,
    compute_thumbnails,
    is_adaptively_sampled,
    sample_by_motion,
)

_CELL_COUNT = GRID_SHAPE[0] * GRID_SHAPE[1]
_FEATURE_SIZE = 8


class FrameForecast(NamedTuple):
    """The prediction of the newest frame from the earlier ones.

    `error` is the mean absolute error per cell and `scale` is its expected value, both of shape (n
    * 40,). `state` has shape (n * 40, hidden).
    """

    error: Tensor
    scale: Tensor
    prior: DiagonalGaussian
    state: Tensor


class FramePredictor(Network):
    """The network of `NextFrame`, for windows (n, 4, 40, 64).

    Images are compared at half size, where the error is smoother and its gradient covers larger
    displacements.
    """

    places: Tensor
    spread: Tensor
    across: Tensor
    down: Tensor
    pixels: Tensor

    def __init__(self, hidden: int, latent: int, warmup_steps: int) -> None:
        super().__init__()
        # The attribute names are keys of stored weights. `see` is the CNN, `emit` the output layer.
        self.see = nn.Sequential(
            nn.Conv2d(4, 16, CELL_SIZE, CELL_SIZE),
            nn.ReLU(),
            nn.Conv2d(16, _FEATURE_SIZE, 3, padding=1),
        )
        # A learned per-cell bias, because a convolution cannot represent position.
        self.habits = nn.Parameter(torch.zeros(_FEATURE_SIZE, *GRID_SHAPE))
        self.srnn = SRNN(_FEATURE_SIZE, _FEATURE_SIZE, hidden, latent)
        self.emit = nn.Linear(latent, 3)
        self.warmup_steps = warmup_steps
        self.step_count = 0

        identity_grid = functional.affine_grid(
            torch.eye(2, 3)[None], [1, 1, THUMBNAIL_HEIGHT, THUMBNAIL_WIDTH], True
        )
        cells = torch.eye(_CELL_COUNT).reshape(_CELL_COUNT, 1, *GRID_SHAPE)
        upsampling = functional.interpolate(
            cells, (THUMBNAIL_HEIGHT, THUMBNAIL_WIDTH), mode="bilinear"
        ).flatten(1)
        pixel_size = torch.diag(2 / torch.tensor([THUMBNAIL_WIDTH - 1, THUMBNAIL_HEIGHT - 1]))
        self.register_buffer("places", identity_grid.flatten(), persistent=False)
        self.register_buffer("spread", torch.kron(upsampling, pixel_size), persistent=False)
        # Gradients use matrices, because onnxruntime is slow at single-channel convolutions.
        self.register_buffer("across", torch.gradient(torch.eye(THUMBNAIL_WIDTH), dim=1)[0], False)
        self.register_buffer("down", torch.gradient(torch.eye(THUMBNAIL_HEIGHT), dim=0)[0], False)
        pixels = (
            torch.arange(THUMBNAIL_HEIGHT * THUMBNAIL_WIDTH)
            .reshape(GRID_SHAPE[0], CELL_SIZE, GRID_SHAPE[1], CELL_SIZE)
            .transpose(1, 2)
        )
        self.register_buffer(
            "pixels", pixels.reshape(_CELL_COUNT, CELL_SIZE, CELL_SIZE), persistent=False
        )

    def extract_features(self, before: Tensor, after: Tensor) -> Tensor:
        """Map two images (n, 1, 20, 32) to features (n * 40, feature size).

        The temporal difference times the spatial gradient gives the normal flow (Horn and Schunck
        1981). A small network would spend most of its training on learning that product.
        """
        change = 4 * (after - before)
        image_sum = after + before
        gradient_x = image_sum @ self.across
        gradient_y = self.down @ image_sum
        speed = change / (gradient_x * gradient_x + gradient_y * gradient_y + 0.25)
        channels = [after, change.abs(), speed * gradient_x, speed * gradient_y]
        features = self.see(torch.cat(channels, 1)) + self.habits
        return features.flatten(2).transpose(1, 2).reshape(-1, _FEATURE_SIZE)

    def compute_warp_error(self, z: Tensor, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        """Warp `before` by the latent `z`. Return the error per cell, and its predicted scale."""
        emission = self.emit(z)
        warped = _warp_images(
            before,
            self._compute_sampling_grid(emission[:, :2]).reshape(
                -1, THUMBNAIL_HEIGHT, THUMBNAIL_WIDTH, 2
            ),
        )
        return functional.avg_pool2d((after - warped).abs(), CELL_SIZE).flatten(), _decode_scale(
            emission
        )

    def _compute_sampling_grid(self, displacements: Tensor) -> Tensor:
        return torch.addmm(self.places, displacements.reshape(-1, 2 * _CELL_COUNT), self.spread)

    def compute_sparse_nll(self, windows: Tensor) -> Tensor:
        """Return the negative log likelihood (n * 40,) of adaptively sampled windows.

        A cell at the still level is equal in all frames. It gets 0, and skips the SRNN and the
        warp.
        """
        previous, newest = windows[:, 2:].float().split(1, 1)
        cell_change = functional.avg_pool2d((newest - previous).abs(), CELL_SIZE).flatten()
        # The graph cannot run on zero cells, so cell 0 is prepended and its result discarded.
        cells = torch.cat([cell_change.new_zeros(1).long(), cell_change.nonzero()[:, 0]])
        images = compute_thumbnails(windows).split(1, 1)
        window_indices = cells // _CELL_COUNT
        emission = self.emit(self.filter_state(images, cells)[1].mean)
        displacements = (
            torch.zeros_like(cell_change)[:, None]
            .repeat(1, 2)
            .index_copy(0, cells[1:], emission[1:, :2])
        )
        pixels = (
            self.pixels[cells - window_indices * _CELL_COUNT]
            + (THUMBNAIL_HEIGHT * THUMBNAIL_WIDTH * window_indices)[:, None, None]
        )
        warped = _warp_images(
            images[2][window_indices],
            self._compute_sampling_grid(displacements).reshape(-1, 2)[pixels],
        )
        error = (images[3].flatten()[pixels] - warped[:, 0]).abs().flatten(1).mean(1)
        return torch.zeros_like(cell_change).scatter(
            0, cells[1:], _compute_laplace_nll(error, _decode_scale(emission))[1:]
        )

    def filter_state(
        self, images: tuple[Tensor, ...], cells: Tensor | None = None
    ) -> tuple[Tensor, DiagonalGaussian]:
        """Return the state after the first three images, and the prior for the fourth."""
        first, second = (self.extract_features(*images[i : i + 2]) for i in range(2))
        if cells is not None:
            first = first[cells]
            second = second[cells]
        state, prior = self.srnn.compute_prior(first, *self.srnn.create_initial_state(first))
        return self.srnn.compute_prior(
            second, state, self.srnn.compute_posterior(prior, state, second).mean
        )

    def predict_frame(self, windows: Tensor) -> FrameForecast:
        images = compute_thumbnails(windows).split(1, 1)
        state, prior = self.filter_state(images)
        return FrameForecast(*self.compute_warp_error(prior.mean, *images[2:]), prior, state)

    def forward(self, windows: Tensor) -> Tensor:
        """Return the state of every cell after the newest frame, with shape (n, 40 * hidden)."""
        images = compute_thumbnails(windows).split(1, 1)
        state, prior = self.filter_state(images)
        newest = self.extract_features(*images[2:])
        state, _ = self.srnn.compute_prior(
            newest, state, self.srnn.compute_posterior(prior, state, newest).mean
        )
        return state.reshape(-1, _CELL_COUNT * self.srnn.hidden_size)

    def loss(self, batch: Tensor) -> Tensor:
        """Return the negative ELBO per pixel of the newest frame, under Laplace noise.

        The prior mean is also trained to predict, because scoring uses it instead of a sample.
        """
        self.step_count += self.training
        kl_weight = min(0.2 + 0.8 * self.step_count / self.warmup_steps, 1) if self.training else 1
        images = compute_thumbnails(batch).split(1, 1)
        state, prior = self.filter_state(images)
        posterior = self.srnn.compute_posterior(prior, state, self.extract_features(*images[2:]))
        reconstruction_loss = _compute_laplace_nll(
            *self.compute_warp_error(posterior.sample(), *images[2:])
        )
        error, scale = self.compute_warp_error(prior.mean, *images[2:])
        # With the likelihood alone, the network would widen the scale of moving cells instead of
        # learning the warp.
        prediction_loss = _compute_laplace_nll(error, scale) + error / NOISE_FLOOR
        return (
            reconstruction_loss
            + kl_weight * posterior.compute_kl_divergence(prior) / CELL_SIZE**2
            + prediction_loss
        ).mean()


def _warp_images(images: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=True)


def _decode_scale(emission: Tensor) -> Tensor:
    return NOISE_FLOOR + (emission[:, 2].clamp(max=5) - 3).exp()


def _compute_laplace_nll(error: Tensor, scale: Tensor) -> Tensor:
    """Return the Laplace negative log likelihood, relative to zero error at the minimum scale."""
    return error / scale + (scale / NOISE_FLOOR).log()


class _PredictionErrorMap(nn.Module):
    def __init__(self, predictor: FramePredictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, windows: Tensor) -> Tensor:
        if is_adaptively_sampled(windows):
            return self.predictor.compute_sparse_nll(windows).reshape(-1, *GRID_SHAPE)
        return _compute_laplace_nll(*self.predictor.predict_frame(windows)[:2]).reshape(
            -1, *GRID_SHAPE
        )


class _UncertaintyMap(_PredictionErrorMap):
    def forward(self, windows: Tensor) -> Tensor:
        _, prior = self.predictor.filter_state(compute_thumbnails(windows).split(1, 1))
        return prior.entropy().reshape(-1, *GRID_SHAPE)


class NextFrame(BaseVideoEstimator):
    """An encoder with three fitted modules, each of which takes windows.

    Attributes:
        module_: Outputs the embedding (n, size).
        surprise_: Outputs the negative log likelihood of the newest frame per cell (n, 5, 8).
        uncertainty_: Outputs the entropy of the prior (n, 5, 8), which does not depend on the
            newest frame.
    """

    is_pretrained = True

    def __init__(
        self,
        size: int = 32,
        hidden: int = 16,
        latent: int = 4,
        steps: int = 600,
        batch_size: int = 32,
        learning_rate: float = 8e-3,
        seed: int = 0,
    ) -> None:
        self.size = size
        self.hidden = hidden
        self.latent = latent
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed

    def estimate_cost(self, rows: int, width: int) -> float:
        return 1 + self.steps * self.batch_size * 2.5e-4

    def fit(self, X: Any, y: Any = None) -> Self:
        x = self._select_normal_windows(X, y)
        self._assemble_modules(self.trained(self._build_network, sample_by_motion(x, self.seed)))
        states = run_in_chunks(self.predictor_, x[:: math.ceil(len(x) / 2_048)])
        if not states.std(0).max() > 1e-5:
            raise TrainingError(
                "the encoder collapsed: all frames have the same embedding",
                code="encoder_collapsed",
            )
        self.effective_rank_ = compute_effective_rank(self._projection.fit(states)(states))
        return self

    def transform(self, X: Any) -> np.ndarray:
        return self._run_module(X)

    def load_weights(self, weights: dict[str, np.ndarray]) -> Self:
        """Load the `weights` of an encoder with the same parameters, instead of training."""
        with use_seed(0):
            self._assemble_modules(self._build_network().requires_grad_(False))
        self.module_.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        return self

    def _build_network(self) -> FramePredictor:
        return FramePredictor(self.hidden, self.latent, max(self.steps // 2, 1))

    def _assemble_modules(self, predictor: FramePredictor) -> None:
        self.predictor_ = predictor
        self._projection = PCAProjection(_CELL_COUNT * self.hidden, self.size)
        self.module_ = nn.Sequential(predictor, self._projection).eval()
        self.surprise_ = _PredictionErrorMap(predictor).eval()
        self.uncertainty_ = _UncertaintyMap(predictor).eval()
