"""`oddmill demo --video`: trains on rendered clips from one camera, and detects an intruder."""

from pathlib import Path

from oddmill.cli.output import configure_progress_logging, echo
from oddmill.errors import StateError
from oddmill.project.context import Project

_PROJECT_DIRECTORY = "aurora-video-demo"
_SOURCE_DIRECTORY = "data/simulated-clips"
_CLIP_COUNT = 12


def make_project_exists_error(project: Project) -> StateError:
    return StateError(
        f"{project.root} contains another project; run the demo elsewhere with -C DIR",
        code="project_exists",
    )


def run_video_demo(root: Path) -> None:
    """Run the demo in a subdirectory of `root`."""
    from tabulate import tabulate

    from oddmill.demo.aurora_scene import make_incident_scene, make_normal_scene, render_scene
    from oddmill.io.writers import write_table
    from oddmill.modalities.batch import ScoringOptions
    from oddmill.modalities.video.decoding.clip import Clip
    from oddmill.modalities.video.motion.features import compute_motion_features
    from oddmill.pipeline.creation import create_project
    from oddmill.scoring.batch import score_source
    from oddmill_flows.launch import open_flow_launcher

    project = Project(root / _PROJECT_DIRECTORY)
    source_directory = project.root / _SOURCE_DIRECTORY
    if not project.paths.settings_file.exists():
        for index in range(_CLIP_COUNT):
            render_scene(make_normal_scene(index), source_directory / f"clip-{index + 1:02}.mp4")
        create_project(project.root, {"source": str(source_directory)}, name="aurora-video")
    if project.settings.data.source != _SOURCE_DIRECTORY:
        raise make_project_exists_error(project)

    configure_progress_logging()
    echo(
        f"{_CLIP_COUNT} unlabelled clips show groups passing a store.\n"
        f"The project is {project.root}\n"
    )
    with open_flow_launcher(project) as launcher:
        if launcher.run_retrain_flow() is None:
            echo("The clips have not changed, so nothing was retrained.")

    input_directory = project.root / "data/tonight"
    output_directory = project.paths.reports / "tonight"
    render_scene(make_normal_scene(100), input_directory / "group.mp4")
    intruder_mask = render_scene(make_incident_scene(101), input_directory / "intruder.mp4")
    options = ScoringOptions(timeline=output_directory, overlay=output_directory)
    result = score_source(project, input_directory, None, options)
    write_table(result.frame, output_directory / "scores.csv")
    motion_features = [
        {"clip": path.name} | vars(compute_motion_features(Clip(path)))
        for path in sorted(input_directory.glob("*.mp4"))
    ]
    features_table = tabulate(motion_features, "keys", floatfmt=".1f")
    echo(f"\nTwo new clips, and their motion features:\n\n{features_table}")
    assert result.events is not None
    events = result.events[["path", "start", "end", "alarms", "score"]]
    echo(f"\nTheir events:\n\n{tabulate(events, 'keys', floatfmt='.1f', showindex=False)}")
    intruder_frames = result.frame[result.frame["path"] == "intruder.mp4"][intruder_mask]
    seconds = intruder_frames["seconds"]
    echo(
        f"\nThe intruder is in view from {seconds.min():.1f} to {seconds.max():.1f} s, and"
        f" {intruder_frames['is_anomaly'].mean():.0%} of those frames are flagged.\n"
        f"Scores, timelines and overlay videos are in {output_directory}"
    )
