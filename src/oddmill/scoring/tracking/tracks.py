"""`oddmill video track`: a table with one row per object and step."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from oddmill.errors import DataError
from oddmill.io.directories import escape_filename
from oddmill.io.writers import TableWriter
from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.tracking.footage import resample_frames
from oddmill.modalities.video.tracking.frame_state import FrameState
from oddmill.modalities.video.tracking.tracker import ObjectTracker
from oddmill.modalities.video.tracking.tracks import track_confirmed_objects
from oddmill.progress import track_progress
from oddmill.scoring.files import list_input_files, resolve_output_paths
from oddmill.scoring.tracking.models import SceneModelVersion

_STEPS_PER_CHUNK = 1_000


def write_tracks(scene_version: SceneModelVersion, source: Path, output: Path) -> dict[str, Any]:
    """Write the tracks of the clips at `source` to `output`, and return a JSON summary.

    A clip that fails partway keeps the rows written so far, and is listed under `problems`.

    Raises:
        DataError: No clip could be read.
    """
    project = scene_version.project
    track_count = 0
    row_count = 0
    errors: list[str] = []
    files = list_input_files(project, project.settings.data_schema, source)
    with TableWriter(output) as writer:
        for file in files:
            resolve_output_paths(project, [file], output, (output.suffix.lower(),))
        writer.write(
            _build_track_table(
                scene_version, "", (1, 1), [(0, ObjectTracker(scene_version.models).frame_state)]
            )
        )
        for file in track_progress(files, "clip"):
            track_names: set[str] = set()
            try:
                for chunk in _iter_track_chunks(scene_version, scene_version.open_clip(file)):
                    writer.write(chunk)
                    track_names.update(chunk["track"])
                    row_count += len(chunk)
            except DataError as error:
                errors.append(escape_filename(str(error)))
            track_count += len(track_names)
        if len(errors) == len(files) and not row_count:
            raise DataError(
                "\n  ".join(["no clip could be read:", *errors]), code="unreadable_inputs"
            )
    counts = {"clips": len(files) - len(errors), "tracks": track_count, "rows": row_count}
    return {"version": scene_version.version, **counts, "output": str(output), "problems": errors}


def _iter_track_chunks(scene_version: SceneModelVersion, clip: Clip) -> Iterator[pd.DataFrame]:
    states = track_confirmed_objects(
        scene_version.models,
        track_progress(resample_frames(clip, scene_version.models.metadata.step), "step"),
    )
    steps = ((frame.frame_number, state) for frame, state in states if frame.image is not None)
    while chunk := list(islice(steps, _STEPS_PER_CHUNK)):
        yield _build_track_table(scene_version, escape_filename(clip.name), clip.size, chunk)


def _build_track_table(
    scene_version: SceneModelVersion,
    clip_name: str,
    source_size: tuple[int, int],
    steps: list[tuple[int, FrameState]],
) -> pd.DataFrame:
    """Build the output rows.

    `clip_name` is part of the track id, because a separate column would become a feature.
    """
    all_objects = FrameState.concatenate([state for _, state in steps])
    tracks = pd.Series(
        [f"{clip_name}#{identity.number}" for identity in all_objects.identities], dtype="str"
    )
    frame_numbers = np.repeat(
        [frame_number for frame_number, _ in steps], [len(state.identities) for _, state in steps]
    )
    return pd.DataFrame(
        {"track": tracks, "frame": frame_numbers}
        | scene_version.describe_objects(all_objects, source_size)
    )
