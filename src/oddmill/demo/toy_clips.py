"""`oddmill video toy`: clips of the toy world, and their ground truth."""

from pathlib import Path

import numpy as np
import pandas as pd

from oddmill.demo.toy_camera import compute_occlusion, write_episode_video
from oddmill.demo.toy_world import Episode, Incident, add_incident, make_toy_episode, make_toy_room
from oddmill.errors import DataError
from oddmill.progress import track_progress


def write_toy_clips(
    output_directory: Path,
    room_seed: int,
    seeds: range,
    frame_count: int,
    incident: Incident | None,
) -> dict[str, Episode]:
    """Write one clip per seed, and return the episodes by file name.

    Raises:
        DataError: An output file already exists.
    """
    paths = {seed: output_directory / f"toy-{seed}.mp4" for seed in seeds}
    if existing_path := next((path for path in paths.values() if path.exists()), None):
        raise DataError(
            f"{existing_path} already exists. Choose another directory or --seed.",
            code="output_exists",
        )
    episodes = {}
    for seed, path in track_progress(paths.items(), "clip"):
        episode = make_toy_episode(make_toy_room(room_seed), seed, frame_count)
        episodes[path.name] = add_incident(episode, incident) if incident else episode
        write_episode_video(episodes[path.name], path)
    return episodes


def build_ground_truth(clip_name: str, episode: Episode) -> pd.DataFrame:
    """Return one row per object and frame of `episode`."""
    visible_fractions, occluders = compute_occlusion(episode)
    frames, objects = np.nonzero(~np.isnan(episode.positions[..., 0]))
    occluder_names = [f"screen {index}" for index in range(len(episode.room.occluders))]
    occluder_names += [f"thing {index}" for index in range(len(episode.widths))]
    x, y = episode.positions[frames, objects].round(2).T
    visible = visible_fractions[frames, objects]
    return pd.DataFrame(
        {"path": clip_name, "frame": frames, "thing": objects, "x": x, "y": y}
        | {"width": episode.widths[objects].round(2), "erratic": episode.is_erratic[objects]}
        | {"visible": visible.round(2), "anomaly": episode.anomaly_mask[frames]}
        | {
            "behind": np.where(
                visible < 1, np.array(occluder_names)[occluders[frames, objects]], ""
            )
        }
    )
