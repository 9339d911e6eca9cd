"""The `video` subcommands that use a project's scene models."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from oddmill.cli.output import (
    ANY_PATH,
    FILE_PATH,
    TABLE_OUTPUT_HELP,
    Decorator,
    combine_decorators,
    frame_rate_option,
    json_option,
    open_current_project,
    print_result,
)
from oddmill.errors import DataError

if TYPE_CHECKING:
    from oddmill.scoring.tracking.models import SceneModelVersion

type _VectorsByObject = dict[int, tuple[float, float]]


def _scene_options(output_help: str) -> Decorator:
    return combine_decorators(
        click.argument("source", metavar="INPUT", type=ANY_PATH),
        click.option("-o", "--output", required=True, type=FILE_PATH, help=output_help),
        click.option(
            "--version",
            metavar="N",
            type=int,
            help="Use the scene models of this version.  [default: the champion]",
        ),
        frame_rate_option,
        json_option,
    )


_rollout_options = combine_decorators(
    _scene_options("The animation to write: a .gif or .mp4 file."),
    click.option(
        "--frame",
        metavar="N",
        type=click.IntRange(0),
        help="The index of the frame to start from.  [default: the last]",
    ),
    click.option(
        "--steps",
        metavar="N",
        type=click.IntRange(1, 250),
        default=20,
        show_default=True,
        help="The number of time steps to simulate.",
    ),
    click.option(
        "--samples",
        metavar="N",
        type=click.IntRange(1, 16),
        default=4,
        show_default=True,
        help="The number of samples, which are drawn side by side.",
    ),
    click.option(
        "--seed",
        metavar="N",
        type=click.IntRange(0),
        default=0,
        show_default=True,
        help="The random seed of the samples.",
    ),
)


def _load_scene_models(version: int | None, frame_rate: float | None) -> SceneModelVersion:
    from oddmill.scoring.tracking.models import SceneModelVersion

    return SceneModelVersion.from_project(open_current_project(), version, frame_rate)


def _parse_object_vectors(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> _VectorsByObject:
    vectors: _VectorsByObject = {}
    for value in values:
        object_number, _, coordinates = value.partition(":")
        try:
            x, y = map(float, coordinates.split(","))
            if not math.isfinite(x + y):
                raise ValueError
            vectors[int(object_number)] = (x, y)
        except ValueError:
            raise click.BadParameter(
                f"it must be {option.metavar}, such as 2:40,-15, got {value!r}"
            ) from None
    return vectors


@click.command("track")
@_scene_options(TABLE_OUTPUT_HELP)
def track_objects(
    source: Path, output: Path, version: int | None, frame_rate: float | None, as_json: bool
) -> None:
    """Track the objects in INPUT, a clip or a directory of clips, also while they are occluded.

    It requires a version trained with `video.scenes`. The table is valid input for `oddmill init
    --time frame --series track`. A clip that cannot be read is reported, and the exit status is
    then 1.
    """
    from oddmill.scoring.tracking.tracks import write_tracks

    report = write_tracks(_load_scene_models(version, frame_rate), source, output)
    template = "Wrote {tracks:,} tracks in {rows:,} rows to {output}, by version {version}."
    print_result(report, as_json, lambda: template.format(**report))
    if report["problems"]:
        raise DataError(
            "\n  ".join(["these clips could not be read:", *report["problems"]]),
            code="unreadable_inputs",
        )


@click.command("what-if")
@_rollout_options
@click.option(
    "--move",
    "positions",
    metavar="N:X,Y",
    multiple=True,
    callback=_parse_object_vectors,
    help="Set the position of object N, in pixels. May be repeated.",
)
@click.option(
    "--velocity",
    "velocities",
    metavar="N:VX,VY",
    multiple=True,
    callback=_parse_object_vectors,
    help="Set the velocity of object N, in pixels per second. May be repeated.",
)
@click.option(
    "--remove",
    "removed_objects",
    metavar="N",
    multiple=True,
    type=int,
    help="Remove object N. May be repeated.",
)
def render_future(
    source: Path,
    output: Path,
    version: int | None,
    frame_rate: float | None,
    as_json: bool,
    frame: int | None,
    steps: int,
    samples: int,
    seed: int,
    positions: _VectorsByObject,
    velocities: _VectorsByObject,
    removed_objects: tuple[int, ...],
) -> None:
    """Simulate what may follow a frame of INPUT, a clip or an image, with its objects edited.

    It requires a version trained with `video.scenes`. Objects are numbered as by `track`; run the
    command without edits to list them.
    """
    import numpy as np

    from oddmill.modalities.video.tracking.rollout import StateEdits
    from oddmill.scoring.tracking.counterfactuals import RolloutRequest, simulate_future

    models = _load_scene_models(version, frame_rate)
    edits = StateEdits(
        {number: np.array(position) for number, position in positions.items()},
        {number: np.array(velocity) for number, velocity in velocities.items()},
        frozenset(removed_objects),
    )
    request = RolloutRequest(source, output, frame=frame, steps=steps, samples=samples, seed=seed)
    report = simulate_future(models, request, edits)
    print_result(report, as_json, lambda: _format_trajectories(report))


@click.command("what-was")
@_rollout_options
def render_past(
    source: Path,
    output: Path,
    version: int | None,
    frame_rate: float | None,
    as_json: bool,
    frame: int | None,
    steps: int,
    samples: int,
    seed: int,
) -> None:
    """Simulate what may precede a frame of INPUT, a clip or an image, and list occluded objects.

    It requires a version trained with `video.scenes`.
    """
    from oddmill.scoring.tracking.counterfactuals import RolloutRequest, simulate_past

    request = RolloutRequest(source, output, frame=frame, steps=steps, samples=samples, seed=seed)
    report = simulate_past(_load_scene_models(version, frame_rate), request)
    lines = list(map(_format_occlusion, report["hidden"])) or ["No known object is occluded."]
    print_result(report, as_json, lambda: "\n".join([*lines, "", _format_trajectories(report)]))


def _format_trajectories(report: dict[str, Any]) -> str:
    from tabulate import tabulate

    frame_name = "the image" if report["frame"] is None else f"frame {report['frame']}"
    footer = f"See {report['output']}, by version {report['version']}."
    if not report["objects"]:
        return f"No object is known in {frame_name}.\n{footer}"
    rows = [
        {
            "object": track["object"],
            f"in {frame_name}": _format_vector(track["x"], track["y"]),
            "velocity": _format_vector(track["vx"], track["vy"]),
            "visible": f"{track['visible']:.0%}",
            f"at {len(track['path']) * report['step']:+.1f} s": _format_vector(*track["path"][-1]),
            "spread": round(track["spread"][-1]),
        }
        for track in report["objects"]
    ]
    return f"{tabulate(rows, 'keys')}\n{footer}"


def _format_vector(x: float, y: float) -> str:
    return f"{round(x)}, {round(y)}"


def _format_occlusion(occlusion: dict[str, Any]) -> str:
    occluder = occlusion["by"]
    occluder_name = f"{occluder['kind']} {occluder['number']}"
    if "box" in occluder:
        occluder_name += f" {occluder['box']}"
    location = f"behind {occluder_name}, at {occlusion['x']:.0f}, {occlusion['y']:.0f}"
    probability = f"{occlusion['probability']:.0%}"
    if occlusion["object"] is None:
        return f"An object may be {location}: in training, one was {probability} of the time."
    return f"Object {occlusion['object']} is {location}, with probability {probability}."
