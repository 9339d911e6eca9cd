"""The `demo` command: the Aurora example, from the first night's data to a gated retraining."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from oddmill.cli.output import configure_progress_logging, echo, get_project_directory
from oddmill.cli.video_demo import make_project_exists_error, run_video_demo
from oddmill.project.context import Project

if TYPE_CHECKING:
    import pandas as pd

_SOURCE_DIRECTORY = "data/simulated-nights"
_PROJECT_DIRECTORY = "aurora-demo"


@click.command("demo")
@click.option(
    "--video",
    is_flag=True,
    help="Train on rendered clips and detect an intruder, in aurora-video-demo/.",
)
def run_demo(video: bool) -> None:
    """Run the Aurora example end to end. Each further call adds a night of data.

    It runs in the project directory if that is the example, and otherwise in aurora-demo/.
    """
    if video:
        run_video_demo(get_project_directory())
    else:
        _run_tabular_demo(get_project_directory())


def _run_tabular_demo(root: Path) -> None:
    import pandas as pd

    from oddmill.modalities.batch import ScoringOptions
    from oddmill.pipeline.creation import create_project
    from oddmill.scoring.batch import score_source
    from oddmill_flows.launch import open_flow_launcher

    project = _find_demo_project(root)
    source_directory = project.root / _SOURCE_DIRECTORY
    if not any(source_directory.glob("night-*.csv")):
        _write_next_night(source_directory)
    if not project.paths.settings_file.exists():
        create_project(project.root, {"source": str(source_directory), "id": "clip"}, name="aurora")

    configure_progress_logging()
    echo(
        "Aurora's cameras summarize each clip in four features. The data has no labels.\n"
        f"The project is {project.root}\n"
    )
    with open_flow_launcher(project) as launcher:
        if launcher.run_retrain_flow() is None:
            echo("The existing nights have not changed, so nothing was retrained.")
        _print_top_alarm(project, pd.read_csv(min(source_directory.glob("night-*.csv"))))
        night_path = _write_next_night(source_directory)
        predictions = score_source(project, night_path, None, ScoringOptions()).frame
        echo(
            f"\nAnother night, {night_path.name}, raises {predictions['is_anomaly'].sum()} alarms."
            " Retraining with it.\n"
        )
        launcher.run_retrain_flow()
    program = "oddmill" if project.root == Path.cwd() else f"oddmill -C {project.root}"
    echo(f"\nNext: {program} ui, status, history, lineage or verify.")


def _find_demo_project(root: Path) -> Project:
    """Return the project in `root` if it is this example, or else the one in a subdirectory."""
    for project in (Project(root), Project(root / _PROJECT_DIRECTORY)):
        has_settings = project.paths.settings_file.exists()
        if has_settings and project.settings.data.source == _SOURCE_DIRECTORY:
            return project
    if has_settings:
        raise make_project_exists_error(project)
    return project


def _write_next_night(directory: Path) -> Path:
    from oddmill.demo.aurora import simulate_clip_features
    from oddmill.io.writers import write_table

    existing_paths = directory.glob("night-[0-9][0-9][0-9].csv")
    night = 1 + max((int(path.stem[-3:]) for path in existing_paths), default=0)
    path = directory / f"night-{night:03}.csv"
    clip_count = 200 if night == 1 else 600
    first_clip_id = 1000 * (night - 1) + 1
    write_table(simulate_clip_features(clip_count, night, first_clip_id), path)
    return path


def _print_top_alarm(project: Project, clips: pd.DataFrame) -> None:
    from tabulate import tabulate

    from oddmill.registry.versions import VersionRegistry

    scorer = VersionRegistry(project).load_scorer()
    clips = clips.set_index("clip")
    predictions = scorer.score(clips)
    top_id = predictions["score"].idxmax()
    top_clip = clips.loc[top_id]
    prediction = predictions.loc[top_id]
    outcome = "flagged" if prediction["is_anomaly"] else "not flagged"
    echo(
        f"\nClip {top_id} has the first night's top score, and is {outcome}"
        f" (p = {prediction['p_value']:.3f}).\n"
    )
    z_scores = (top_clip - clips.mean()) / clips.std()
    other_clips = clips.drop(top_id)
    rows = [
        [
            name,
            top_clip[name],
            other_clips[name].min(),
            other_clips[name].max(),
            round(z_scores[name], 2),
        ]
        for name in clips
    ]
    echo(tabulate(rows, ["column", "its value", "others from", "to", "z-score"]))
    attribution = scorer.explain(clips.loc[[top_id]]).iloc[0]
    echo(
        f"\nNo column is beyond {z_scores.abs().max():.1f} standard deviations. But given the"
        f" others, {attribution['column']} should be about {attribution['expected']:g}, and it is"
        f" {attribution['seen']:g}."
    )


COMMANDS = [run_demo]
