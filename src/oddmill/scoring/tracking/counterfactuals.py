"""`oddmill video what-if` and `what-was`: rollouts from one frame, forward or backward."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from oddmill.errors import DataError
from oddmill.inference.blob import Blob
from oddmill.inference.schema import ImageOptions
from oddmill.io.directories import SampleFile
from oddmill.modalities.image.decoding import decode_image
from oddmill.modalities.image.files import IMAGE_SUFFIXES
from oddmill.modalities.video.files import list_clips
from oddmill.modalities.video.tracking import footage
from oddmill.modalities.video.tracking.drawing import RolloutRenderer
from oddmill.modalities.video.tracking.foreground import SegmentedFrame
from oddmill.modalities.video.tracking.frame_state import FrameState
from oddmill.modalities.video.tracking.occluded_objects import (
    OccludedObject,
    find_occluded_objects,
    list_occlusion_priors,
)
from oddmill.modalities.video.tracking.rollout import (
    StateEdits,
    apply_edits,
    reverse_time,
    sample_trajectories,
)
from oddmill.modalities.video.tracking.state_layout import POSITION
from oddmill.modalities.video.tracking.tracks import detect_objects_in_image, track_objects
from oddmill.modalities.video.writer import ANIMATION_SUFFIXES, write_animation
from oddmill.progress import track_progress
from oddmill.scoring.files import resolve_output_paths
from oddmill.scoring.tracking.models import SceneModelVersion

MAX_RENDERED_IMAGES = 1_000
_SUMMARY_SAMPLE_COUNT = 64


@dataclass(frozen=True)
class RolloutRequest:
    """The options of a rollout from `frame` of `source`, by default from its last frame.

    `samples` trajectories of `steps` steps are rendered to `output`.
    """

    source: Path
    output: Path
    frame: int | None = None
    steps: int = 20
    samples: int = 4
    seed: int = 0


class _InitialState(NamedTuple):
    """`frame` is None for a still image. `source_size` is the source's (width, height)."""

    frame: int | None
    source_size: tuple[int, int]
    segmented: SegmentedFrame
    state: FrameState

    @property
    def scale(self) -> np.ndarray:
        return np.divide(self.source_size, footage.FRAME_SIZE)


def simulate_future(
    scene_version: SceneModelVersion, request: RolloutRequest, edits: StateEdits
) -> dict[str, Any]:
    """Apply `edits`, render a forward rollout, and return its JSON summary.

    `edits` are in source pixels and seconds.

    Raises:
        DataError: The source, the request or an edit is invalid.
    """
    initial = _load_initial_state(scene_version, request)
    step_seconds = scene_version.models.metadata.step
    for number, position in edits.positions.items():
        if (position < 0).any() or (position > initial.source_size).any():
            size = " by ".join(map(str, initial.source_size))
            raise DataError(
                f"object {number} must be moved to a position within {size} pixels",
                code="invalid_edit",
            )
    for number, velocity in edits.velocities.items():
        if (np.abs(velocity) * step_seconds > initial.source_size).any():
            raise DataError(
                f"the velocity of object {number} exceeds one image size per step",
                code="invalid_edit",
            )
    positions = {number: position / initial.scale for number, position in edits.positions.items()}
    velocities = {
        number: velocity * step_seconds / initial.scale
        for number, velocity in edits.velocities.items()
    }
    state = apply_edits(initial.state, replace(edits, positions=positions, velocities=velocities))
    return _render_rollout(scene_version, request, initial._replace(state=state), is_forward=True)


def simulate_past(scene_version: SceneModelVersion, request: RolloutRequest) -> dict[str, Any]:
    """Render a backward rollout, and return its JSON summary with the occluded objects."""
    initial = _load_initial_state(scene_version, request)
    models = scene_version.models
    occluded_objects = find_occluded_objects(models, initial.segmented, initial.state)
    estimates = initial.state.posteriors.copy()
    for occluded in occluded_objects:
        estimates[occluded.row, POSITION] = occluded.position
    initial = initial._replace(state=replace(initial.state, posteriors=estimates))
    occluded_objects += list_occlusion_priors(models) if initial.frame is None else []
    occlusions = {
        "hidden": [
            _describe_occlusion(scene_version, initial, occluded) for occluded in occluded_objects
        ]
    }
    return _render_rollout(scene_version, request, initial, is_forward=False) | occlusions


def _load_initial_state(scene_version: SceneModelVersion, request: RolloutRequest) -> _InitialState:
    source = request.source
    frame_number = request.frame
    if request.output.suffix.lower() not in ANIMATION_SUFFIXES:
        raise DataError(
            f"{request.output}: the output must end in {' or '.join(ANIMATION_SUFFIXES)}",
            code="unsupported_format",
        )
    if (image_count := request.steps * request.samples) > MAX_RENDERED_IMAGES:
        raise DataError(
            f"--steps times --samples is limited to {MAX_RENDERED_IMAGES:,}, got {image_count:,}",
            code="limit_exceeded",
        )
    resolve_output_paths(
        scene_version.project, [SampleFile(source.name, source)], request.output, ANIMATION_SUFFIXES
    )
    if source.suffix.lower() in IMAGE_SUFFIXES and not source.is_dir():
        if frame_number:
            raise DataError(
                f"{source} is a still image, and has no frame {frame_number}", code="unknown_frame"
            )
        with Blob.from_path(source.name, source).open_stream() as file:
            image = decode_image(file)
            pixels = image.to_array(ImageOptions(), footage.FRAME_SIZE)
        return _InitialState(
            None,
            (image.width, image.height),
            *detect_objects_in_image(scene_version.models, pixels),
        )
    if len(files := list_clips(source)) > 1:
        raise DataError(
            f"{source} contains {len(files):,} clips. Specify one of them.", code="ambiguous_source"
        )
    clip = scene_version.open_clip(files[0])
    if frame_number is not None and frame_number >= clip.metadata.frame_count:
        raise DataError(
            f"{clip.name} has no frame {frame_number}; the last is {clip.metadata.frame_count - 1}",
            code="unknown_frame",
        )
    # Track from the first frame, so that object numbers match those of `video track`.
    steps = track_objects(
        scene_version.models, footage.resample_frames(clip, scene_version.models.metadata.step)
    )
    steps = takewhile(
        lambda step: frame_number is None or step[0].frame_number <= frame_number, steps
    )
    [(frame, segmented, state)] = deque(
        (step for step in track_progress(steps, "step") if step[1] is not None), 1
    )
    assert segmented is not None
    if not state.step and frame.image is not None:
        return _InitialState(
            frame.frame_number,
            clip.size,
            *detect_objects_in_image(scene_version.models, frame.image),
        )
    return _InitialState(
        frame.frame_number,
        clip.size,
        segmented,
        state.take([identity.number > 0 for identity in state.identities]),
    )


def _render_rollout(
    scene_version: SceneModelVersion,
    request: RolloutRequest,
    initial: _InitialState,
    is_forward: bool,
) -> dict[str, Any]:
    models = scene_version.models
    state = initial.state
    motion_session, start_state = (
        (models.forward_motion, state)
        if is_forward
        else (models.backward_motion, reverse_time(state))
    )
    step_seconds = models.metadata.step * (1 if is_forward else -1)
    trajectories = sample_trajectories(
        motion_session, start_state, request.steps, _SUMMARY_SAMPLE_COUNT, request.seed
    )
    renderer = RolloutRenderer(initial.segmented, models.occluder_map, state, initial.source_size)
    write_animation(
        request.output,
        renderer.render_frames(trajectories[: request.samples], step_seconds),
        abs(step_seconds),
    )
    objects = pd.DataFrame(
        {"object": [identity.number for identity in state.identities]}
        | scene_version.describe_objects(state, initial.source_size)
    ).to_dict("records")
    trajectories = trajectories.astype(float) * initial.scale
    for row, record in enumerate(objects):
        record["path"] = trajectories[:, 1:, row].mean(0).round(1).tolist()
        record["spread"] = np.sqrt(trajectories[:, 1:, row].var(0).sum(1)).round(1).tolist()
    metadata = {"version": scene_version.version, "frame": initial.frame, "step": step_seconds}
    return metadata | {"output": str(request.output), "objects": objects}


def _describe_occlusion(
    scene_version: SceneModelVersion, initial: _InitialState, occluded: OccludedObject
) -> dict[str, Any]:
    occluder: dict[str, Any] = {"kind": occluded.occluder_kind, "number": occluded.occluder_number}
    if occluded.occluder_kind == "fixture":
        box = scene_version.models.metadata.fixtures[occluded.occluder_number - 1].box
        occluder["box"] = np.multiply(box, np.tile(initial.scale, 2)).round().astype(int).tolist()
    identity = None if occluded.row is None else initial.state.identities[occluded.row]
    unseen_steps = initial.state.step - identity.last_seen_step if identity else 0
    x, y = (occluded.position * initial.scale).round(1).tolist()
    return {
        "object": identity and identity.number,
        "by": occluder,
        "x": x,
        "y": y,
        "probability": round(occluded.probability, 2),
        "unseen_seconds": identity and round(unseen_steps * scene_version.models.metadata.step, 2),
    }
