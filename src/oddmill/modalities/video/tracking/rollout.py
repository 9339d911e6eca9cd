"""Samples trajectories from the motion model without images, from a possibly edited state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from oddmill.errors import DataError
from oddmill.modalities.video.tracking import state_layout
from oddmill.modalities.video.tracking.frame_state import FrameState
from oddmill.modalities.video.tracking.state_layout import (
    POSITION,
    VARIANCE,
    VELOCITY,
    VISIBLE_FRACTION,
)
from oddmill.modalities.video.tracking.stored_models import MotionSession

_EDITED_VARIANCE = 0.01


@dataclass(frozen=True)
class StateEdits:
    """Edits by object number, in the pixels and steps of the scene models."""

    positions: Mapping[int, np.ndarray] = field(default_factory=dict)
    velocities: Mapping[int, np.ndarray] = field(default_factory=dict)
    removed_objects: frozenset[int] = frozenset()


def apply_edits(state: FrameState, edits: StateEdits) -> FrameState:
    """Return a copy of `state` with `edits` applied. An unknown object raises `DataError`."""
    numbers = [identity.number for identity in state.identities]
    estimates = state.posteriors.copy()
    if unknown_numbers := {*edits.positions, *edits.velocities, *edits.removed_objects} - {
        *numbers
    }:
        available = ", ".join(map(str, numbers)) or "none"
        raise DataError(
            f"object {min(unknown_numbers)} is not in this frame; its objects: {available}",
            code="unknown_object",
        )
    for values, columns, variance_columns in (
        (edits.positions, POSITION, VARIANCE),
        (edits.velocities, VELOCITY, state_layout.VELOCITY_VARIANCE),
    ):
        for number, value in values.items():
            row = estimates[numbers.index(number)]
            row[columns] = value
            row[state_layout.COVARIANCE] = 0
            row[variance_columns] = np.minimum(row[variance_columns], _EDITED_VARIANCE)
    return replace(state, posteriors=estimates).take(
        [number not in edits.removed_objects for number in numbers]
    )


def reverse_time(state: FrameState) -> FrameState:
    """Convert `state` for the backward model, which cannot use the forward recurrent state."""
    estimates = state.posteriors.copy()
    estimates[:, VELOCITY] *= -1
    estimates[:, state_layout.COVARIANCE] *= -1
    estimates[:, state_layout.IS_INITIALIZED + 1 :] = 0
    return replace(state, posteriors=estimates)


def sample_trajectories(
    motion_session: MotionSession, state: FrameState, step_count: int, sample_count: int, seed: int
) -> np.ndarray:
    """Return positions (sample_count, step_count + 1, objects, 2), starting at `state`.

    Each position is drawn from the prior, and then fed back as a detection.
    """
    rng = np.random.default_rng(seed)
    object_count = len(state.identities)
    last_detections = [appearance.detection for appearance in state.appearances]
    detections = np.tile(
        np.reshape(last_detections, (object_count, sum(state_layout.DETECTION_LAYOUT))),
        (sample_count, 1),
    )
    detections[:, VISIBLE_FRACTION] = np.maximum(detections[:, VISIBLE_FRACTION], 0.9)
    estimates = np.tile(state.posteriors, (sample_count, 1))
    trajectory = [estimates[:, POSITION]]
    for _ in range(step_count):
        estimates = motion_session.predict_state(estimates)
        # Antithetic pairs keep the mean of a small sample centered.
        noise = rng.standard_normal((math.ceil(sample_count / 2) * object_count, 2))
        noise = np.vstack([noise, -noise])[: len(estimates)]
        detections[:, POSITION] = estimates[:, POSITION] + np.sqrt(estimates[:, VARIANCE]) * noise
        estimates = motion_session.correct_state(estimates, detections)
        trajectory.append(estimates[:, POSITION])
    return np.reshape(trajectory, (step_count + 1, sample_count, object_count, 2)).transpose(
        1, 0, 2, 3
    )
