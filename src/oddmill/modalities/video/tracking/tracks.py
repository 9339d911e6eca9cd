"""Builds complete tracks from frame states, for output and for training the motion model."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

import numpy as np

from oddmill.errors import TrainingError
from oddmill.modalities.video.tracking.footage import FRAME_SIZE, ResampledFrame
from oddmill.modalities.video.tracking.foreground import (
    BackgroundModel,
    SegmentedFrame,
    attach_backgrounds,
)
from oddmill.modalities.video.tracking.frame_state import Appearance, FrameState, TrackIdentity
from oddmill.modalities.video.tracking.state_layout import DETECTED_SIZE, POSITION, VISIBLE_FRACTION
from oddmill.modalities.video.tracking.stored_models import SceneModels
from oddmill.modalities.video.tracking.tracker import MAX_UNSEEN_STEPS, ObjectTracker

TRACKLET_STEPS = 24
_MIN_TRACKLETS = 16
_EXTRAPOLATION_STEPS = 10


def track_objects(
    models: SceneModels, frames: Iterable[ResampledFrame]
) -> Iterator[tuple[ResampledFrame, SegmentedFrame | None, FrameState]]:
    """Yield each frame with its segmentation and its online state."""
    search_radius = models.metadata.reach
    tracker = ObjectTracker(models, search_radius)
    for frame, background_model in attach_backgrounds(
        frames, models.backgrounds, search_radius is not None
    ):
        yield frame, *tracker.process_frame(frame.image, background_model)


def track_confirmed_objects(
    models: SceneModels, frames: Iterable[ResampledFrame]
) -> Iterator[tuple[ResampledFrame, FrameState]]:
    """Yield each frame's state after a delay that allows filtering with hindsight.

    Unconfirmed tracks are dropped, as are the steps after a terminated track's last detection.
    """
    pending: deque[tuple[ResampledFrame, FrameState]] = deque()

    def pop_oldest() -> tuple[ResampledFrame, FrameState]:
        frame, state = pending.popleft()
        is_confirmed = [
            identity.number > 0
            and (not identity.is_terminated or state.step <= identity.last_seen_step)
            for identity in state.identities
        ]
        return frame, state.take(is_confirmed)

    for frame, _, state in track_objects(models, frames):
        pending.append((frame, state))
        if len(pending) > MAX_UNSEEN_STEPS + 2:
            yield pop_oldest()
    while pending:
        yield pop_oldest()


def group_detections_by_object(states: Iterable[FrameState]) -> list[tuple[int, np.ndarray]]:
    """Return the first step of each object, and its detections from that step on."""
    starts: dict[int, int] = {}
    detections = defaultdict(list)
    for state in states:
        for identity, detection in zip(state.identities, state.detections, strict=True):
            starts.setdefault(identity.number, state.step)
            detections[identity.number].append(detection)
    return [(starts[number], np.array(rows)) for number, rows in detections.items()]


def extrapolate_past_border(track: np.ndarray) -> np.ndarray:
    """Extend a `track` that ends at the image border to positions outside the image.

    No frame shows an object after it exits, so the model could not otherwise learn that it does not
    return.
    """
    visible_steps = np.flatnonzero(track[:, VISIBLE_FRACTION] > 0.5)
    if len(visible_steps) < 6:
        return track
    first = track[visible_steps[-6]]
    last = track[visible_steps[-3]]
    velocity = (last[POSITION] - first[POSITION]) / (visible_steps[-3] - visible_steps[-6])
    extrapolated = np.tile(last, (_EXTRAPOLATION_STEPS, 1))
    extrapolated[:, POSITION] += np.arange(1, _EXTRAPOLATION_STEPS + 1)[:, None] * velocity
    is_outside = ((extrapolated[:, POSITION] < 0) | (extrapolated[:, POSITION] > FRAME_SIZE)).any()
    return np.vstack([track[: visible_steps[-3] + 1], extrapolated]) if is_outside else track


def extract_tracklets(tracks: list[np.ndarray]) -> np.ndarray:
    """Return a zero-padded tracklet from each detection, with shape (n, 24, detection size).

    Raises:
        TrainingError: There are too few tracklets.
    """
    tracklets = []
    for track in tracks:
        padded = np.pad(track, ((0, TRACKLET_STEPS), (0, 0)))
        detected_steps = np.flatnonzero(track[:, VISIBLE_FRACTION])
        tracklets += [padded[start : start + TRACKLET_STEPS] for start in detected_steps[:-3]]
    if len(tracklets) < _MIN_TRACKLETS:
        raise TrainingError(
            f"the clips contain too few tracks: {_MIN_TRACKLETS} tracked steps are required,"
            f" got {len(tracklets)}",
            code="insufficient_motion",
        )
    return np.array(tracklets)


def detect_objects_in_image(
    models: SceneModels, image: np.ndarray
) -> tuple[SegmentedFrame, FrameState]:
    """Detect the objects in a still `image`, iterating so that sizes and colors converge."""
    segmented, state = ObjectTracker(models).process_frame(
        image, BackgroundModel(models.backgrounds)
    )
    assert segmented is not None
    detections = state.detections
    colors = state.colors
    for _ in range(3 if state.identities else 0):
        detections, colors = models.localize_objects(
            segmented.layers, detections[:, POSITION], detections[:, DETECTED_SIZE], colors
        )
        detections[:, VISIBLE_FRACTION] = detections[:, VISIBLE_FRACTION].clip(0.01)
    identities = [TrackIdentity(row + 1) for row in range(len(detections))]
    appearances = [Appearance.from_detection(segmented, detection) for detection in detections]
    estimates = models.forward_motion.correct_state(state.priors, detections)
    return segmented, FrameState(
        0, identities, appearances, state.priors, estimates, detections, colors
    )
