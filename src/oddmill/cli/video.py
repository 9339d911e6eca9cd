"""The `video` command group."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from oddmill.cli.output import (
    ANY_PATH,
    DIRECTORY_PATH,
    FILE_PATH,
    TABLE_OUTPUT_HELP,
    echo,
    frame_rate_option,
)
from oddmill.cli.scene_commands import render_future, render_past, track_objects
from oddmill.errors import DataError


@click.group(commands=[track_objects, render_future, render_past])
def video() -> None:
    """Extract features from video clips, and track and simulate their objects."""


@video.command("fingerprint")
@click.argument("directory", type=ANY_PATH)
@click.option("-o", "--output", required=True, type=FILE_PATH, help=TABLE_OUTPUT_HELP)
@frame_rate_option
def write_motion_features(directory: Path, output: Path, frame_rate: float | None) -> None:
    """Compute the motion, blobs, active seconds and brightness of each clip in DIRECTORY.

    The table is valid input for `oddmill init --id path`. A clip that cannot be read has no row
    and is reported, and the exit status is then 1.
    """
    import pandas as pd

    from oddmill.io.directories import escape_filename
    from oddmill.io.writers import check_output_format, write_table
    from oddmill.modalities.video.decoding.clip import Clip
    from oddmill.modalities.video.files import list_clips
    from oddmill.modalities.video.motion.features import compute_motion_features
    from oddmill.progress import track_progress

    check_output_format(output)
    rows: list[dict[str, Any]] = []
    errors: list[str] = []
    for file in track_progress(list_clips(directory), "clip"):
        try:
            features = compute_motion_features(Clip(file.path, file.name, frame_rate))
            rows.append({"path": escape_filename(file.name), **asdict(features)})
        except DataError as error:
            errors.append(str(error))
    if rows:
        write_table(pd.DataFrame(rows), output)
        echo(f"Wrote {len(rows):,} of {len(rows) + len(errors):,} clips to {output}", err=True)
    if errors:
        raise DataError(
            "\n  ".join(["these clips could not be read, and have no row:", *errors]),
            code="unreadable_inputs",
        )


@video.command("toy")
@click.argument("directory", type=DIRECTORY_PATH)
@click.option(
    "--clips",
    "clip_count",
    metavar="N",
    type=click.IntRange(1, 1_000),
    default=20,
    show_default=True,
    help="The number of clips.",
)
@click.option(
    "--frames",
    "frame_count",
    metavar="N",
    type=click.IntRange(10, 10_000),
    default=200,
    show_default=True,
    help="The number of frames per clip.",
)
@click.option(
    "--room",
    metavar="N",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="The seed of the room's layout. Use another to simulate another camera.",
)
@click.option(
    "--seed",
    metavar="N",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    help="The number of the first clip, which is also its random seed.",
)
@click.option(
    "--incident",
    type=click.Choice(["intruder", "runner", "flash"]),
    help="An anomaly to add to each clip.",
)
@click.option(
    "--truth",
    "truth_path",
    type=FILE_PATH,
    help="Write the true position of each object in each frame to this table.",
)
def render_toy_clips(
    directory: Path,
    clip_count: int,
    frame_count: int,
    room: int,
    seed: int,
    incident: Any,
    truth_path: Path | None,
) -> None:
    """Render synthetic clips of bouncing objects, with occlusions, into DIRECTORY."""
    from oddmill.demo.toy_clips import build_ground_truth, write_toy_clips
    from oddmill.io.writers import TableWriter
    from oddmill.progress import track_progress

    with TableWriter(truth_path) as writer:
        seeds = range(seed, seed + clip_count)
        episodes = write_toy_clips(directory, room, seeds, frame_count, incident)
        for name, episode in track_progress(episodes.items() if truth_path else (), "clip"):
            writer.write(build_ground_truth(name, episode))
    noun = "clip" if clip_count == 1 else "clips"
    echo(f"Wrote {clip_count:,} {noun} to {directory}", err=True)


COMMANDS = [video]
