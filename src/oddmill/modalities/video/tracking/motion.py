"""The motion model: an SRNN whose latent is the acceleration of an object at each step.

Its inputs are the predicted position and the CNN features there. Position and velocity are linear
in the accelerations, so their variances are propagated in closed form. The networks learn the
process noise, the measurement noise, and where objects rebound.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from oddmill.encoders.srnn import SRNN, DiagonalGaussian
from oddmill.encoders.training import Network, mlp
from oddmill.modalities.video.tracking.footage import FRAME_SIZE
from oddmill.modalities.video.tracking.state_layout import (
    DETECTION_LAYOUT,
    HIDDEN_SIZE,
    LATENT_SIZE,
    NEXT_INPUT_SIZE,
    STATE_LAYOUT,
    VISIBLE_FRACTION,
)

_DEGREES_OF_FREEDOM = 5


class StateEstimate(NamedTuple):
    """The columns of `STATE_LAYOUT`. `z` is the latent of the SRNN, and `d` its hidden state."""

    position: Tensor
    velocity: Tensor
    variance: Tensor
    velocity_variance: Tensor
    covariance: Tensor
    size: Tensor
    is_initialized: Tensor
    z: Tensor
    next_input: Tensor
    d: Tensor


class MotionModel(Network):
    """Trains on tracklets (n, steps, detection size), each of which starts with a detection."""

    middle: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.srnn = SRNN(NEXT_INPUT_SIZE + 8, 5, HIDDEN_SIZE, LATENT_SIZE)
        # `onset` outputs the initial velocity distribution, and `walls` the rebound parameters.
        self.onset = mlp(2, 16, 4)
        self.walls = mlp(4, 16, 4)
        self.drift = nn.Linear(HIDDEN_SIZE, 3)
        # Zero weights give a constant-velocity filter, which finds the first tracks.
        for network in (self.srnn.prior, self.srnn.posterior, self.onset, self.walls):
            for weights in network[-1].parameters():
                nn.init.zeros_(weights)
        self.register_buffer("middle", torch.tensor(FRAME_SIZE) / 2, persistent=False)

    def initialize_state(self, estimate: StateEstimate, detection: Tensor) -> StateEstimate:
        """Initialize new objects with the learned velocity distribution at their position."""
        position = detection[:, :2]
        is_new = 1 - estimate.is_initialized
        velocity_prior = DiagonalGaussian.from_layer_output(self.onset(position / self.middle - 1))
        return estimate._replace(
            position=estimate.position + is_new * position,
            velocity=estimate.velocity + is_new * 2 * velocity_prior.mean,
            variance=estimate.variance + is_new * 100,
            velocity_variance=estimate.velocity_variance
            + is_new * 4 * velocity_prior.log_variance.exp(),
        )

    def correct_state(self, estimate: StateEstimate, detection: Tensor) -> StateEstimate:
        """Return the posterior given `detection`. One with a visible fraction of 0 is ignored."""
        position, log_noise, size, visible_fraction, features = detection.split(
            list(DETECTION_LAYOUT), 1
        )
        is_detected = (visible_fraction > 0).float()
        innovation = is_detected * (position - estimate.position)
        squared_errors = innovation.square()
        log_innovation = (squared_errors / (estimate.variance + log_noise.exp()) + 0.1).log() / 2
        observed = torch.cat([log_innovation, log_noise / 4, visible_fraction], 1)
        posterior = self.srnn.compute_posterior(
            DiagonalGaussian(estimate.z, estimate.z), estimate.d, observed
        )
        weight = is_detected / (
            estimate.variance + (log_noise + 2 * posterior.log_variance.clamp(-4, 4)).exp()
        )
        position_gain = weight * estimate.variance
        velocity_gain = weight * estimate.covariance
        next_inputs = [
            observed[:, :2],
            (squared_errors + 0.003).log() / 3,
            visible_fraction,
            is_detected,
            features,
        ]
        return estimate._replace(
            position=estimate.position + position_gain * innovation,
            velocity=estimate.velocity + velocity_gain * innovation,
            variance=(1 - position_gain) * estimate.variance + 1e-4,
            velocity_variance=(
                estimate.velocity_variance - velocity_gain * estimate.covariance
            ).clamp(min=1e-6),
            covariance=(1 - position_gain) * estimate.covariance,
            size=estimate.size + is_detected * (size - estimate.size),
            is_initialized=torch.ones_like(estimate.is_initialized),
            z=estimate.z + is_detected * (posterior.mean - estimate.z),
            next_input=is_detected * torch.cat(next_inputs, 1),
        )

    def predict_state(self, estimate: StateEstimate) -> StateEstimate:
        """Return the prior for the next step."""
        direction = estimate.velocity.sign()
        extrapolated = estimate.position + estimate.velocity
        normalized_position = extrapolated / self.middle - 1
        inset, rebound_logit = self.walls(torch.cat([normalized_position, direction], 1)).chunk(
            2, 1
        )
        penetration = (
            direction * (extrapolated - self.middle) + estimate.size / 2 - self.middle + 4 * inset
        )
        wall_proximity = (-penetration.square() / (estimate.variance + 1)).exp()
        inputs = torch.cat(
            [
                estimate.next_input,
                normalized_position,
                estimate.velocity / 2,
                wall_proximity,
                (estimate.variance.log() / 4),
            ],
            1,
        )
        d, prior = self.srnn.compute_prior(inputs, estimate.d, estimate.z)
        drag, jitter = self.drift(d).split([1, 2], 1)
        acceleration = 0.03 * (prior.mean + drag * estimate.velocity)
        acceleration_variance = (2 * prior.log_variance - 1.5).clamp(max=4).exp()
        jitter = (3 * jitter - 4).exp()
        # Reflect the path at a wall. Where objects leave the scene, the rebound is learned as 0.
        rebound = (
            2 * (1.1 * torch.sigmoid(2 * rebound_logit) - 0.05).clamp(0, 1) * (penetration > 0)
        )
        velocity_variance = estimate.velocity_variance + acceleration_variance
        return estimate._replace(
            position=extrapolated
            + acceleration
            - rebound * direction * penetration.minimum(2 * estimate.velocity.abs()),
            velocity=(estimate.velocity + acceleration) * (1 - rebound),
            variance=(
                estimate.variance + 2 * estimate.covariance + velocity_variance + jitter
            ).clamp(1e-4, 2_500),
            velocity_variance=velocity_variance,
            covariance=estimate.covariance + velocity_variance,
            z=prior.mean,
            d=d,
        )

    def loss(self, batch: Tensor) -> Tensor:
        """Return the predictive negative log likelihood of the detections.

        It uses Student's t, because tracks contain errors. Most tracklets have a span of detections
        masked, so that the model learns to predict through occlusion.
        """
        count, steps = batch.shape[:2]
        device = batch.device
        gap_start = torch.randint(1, 3 * steps // 2, (count, 1), device=device)
        steps_since_gap = torch.arange(steps, device=device) - gap_start
        masked_batch = batch.clone()
        masked_batch[:, :, VISIBLE_FRACTION] *= (steps_since_gap < 0) | (
            steps_since_gap >= torch.randint_like(gap_start, 2, 13)
        )
        estimate = self.initialize_state(
            _split_estimates(batch.new_zeros(count, sum(STATE_LAYOUT))), batch[:, 0]
        )
        priors = []
        for detection in masked_batch.unbind(1)[:-1]:
            estimate = self.predict_state(self.correct_state(estimate, detection))
            priors.append((estimate.position, estimate.variance))
        positions, variances = (torch.stack(parts, 1) for parts in zip(*priors, strict=True))
        targets = batch[:, 1:]
        variances = variances + targets[..., 2:4].exp() / 4
        squared_errors = ((targets[..., :2] - positions).square() / variances).sum(2)
        nll = (
            variances.log().sum(2) / 2
            + (_DEGREES_OF_FREEDOM / 2 + 1) * (squared_errors / _DEGREES_OF_FREEDOM).log1p()
        )
        return nll[targets[..., VISIBLE_FRACTION] > 0].mean()


def _split_estimates(estimates: Tensor) -> StateEstimate:
    return StateEstimate(*estimates.split(list(STATE_LAYOUT), 1))


class CorrectionStep(nn.Module):
    """The exportable update: flat priors and detections to flat posteriors."""

    def __init__(self, motion: MotionModel) -> None:
        super().__init__()
        self.motion = motion

    def forward(self, estimates: Tensor, detections: Tensor) -> Tensor:
        initialized = self.motion.initialize_state(_split_estimates(estimates), detections)
        return torch.cat(tuple(self.motion.correct_state(initialized, detections)), 1)


class PredictionStep(nn.Module):
    """The exportable prediction: flat posteriors to the flat priors of the next step."""

    def __init__(self, motion: MotionModel) -> None:
        super().__init__()
        self.motion = motion

    def forward(self, estimates: Tensor) -> Tensor:
        return torch.cat(tuple(self.motion.predict_state(_split_estimates(estimates))), 1)
