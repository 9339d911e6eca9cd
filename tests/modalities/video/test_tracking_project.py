import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from PIL import Image

import oddmill
from conftest import build_once
from oddmill.audit.reproduce import reproduce_version
from oddmill.cli.main import cli
from oddmill.errors import OddmillError, TrainingError
from oddmill.inference.blob import Blob
from oddmill.modalities.video.decoding import windows
from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.tracking.training import SceneTraining
from oddmill.pipeline.creation import create_project
from oddmill.settings.model import VideoSettings
from support import ProjectFixture, raises_code
from support.video import make_indexed_frames, write_test_video


def run_video_command(root, *arguments, expect=0):
    """Run a `video` subcommand in this process, and return its error, JSON or text output."""
    result = CliRunner().invoke(cli, ["-C", *map(str, (root, "video", *arguments))])
    assert result.exit_code == expect, (result.output, result.exception)
    if expect == 1:
        assert isinstance(result.exception, OddmillError)
        return result.exception
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture(scope="module")
def toy_project(session_directory):
    """A read-only project. Its models are trained too briefly to be accurate."""

    def build(root):
        fixture = ProjectFixture(root)
        run_video_command(".", "toy", fixture.source_directory, "--clips", 3, "--frames", 100)
        run_video_command(
            ".",
            "toy",
            root / "new",
            "--clips",
            1,
            "--seed",
            9,
            "--frames",
            70,
            "--truth",
            root / "truth.csv",
        )
        create_project(root, {"source": str(fixture.source_directory)}, name="clips")
        methods = {"next-frame": {"steps": 10}, "scout": {"steps": 60}}
        fixture.update_settings(
            video={"scenes": True, "adaptive": True, "scene_steps": 24},
            training={"candidates": ["cell-memory & next-frame+surprise"], "methods": methods},
        )
        fixture.run_pipeline()

    fixture = build_once(session_directory, "toy-scenes", build)
    fixture.clip = fixture.root / "new/toy-9.mp4"
    fixture.truth = pd.read_csv(fixture.root / "truth.csv")
    return fixture


def test_tracks_match_ground_truth_and_initialize_a_sequence_project(toy_project, tmp_path):
    shutil.copytree(toy_project.clip.parent, tmp_path / "in")
    (tmp_path / "in/cut.mp4").write_bytes(toy_project.clip.read_bytes()[:-900])
    error = run_video_command(
        toy_project.root, "track", tmp_path / "in", "-o", tmp_path / "tracks.csv", expect=1
    )
    assert error.code == "unreadable_inputs"
    assert "cut.mp4" in str(error) and "toy-9.mp4" not in str(error)
    tracks = pd.read_csv(tmp_path / "tracks.csv")
    assert tracks["track"].str.startswith("toy-9.mp4#").all() and tracks.notna().all(axis=None)
    pairs = toy_project.truth.query("visible == 1").merge(tracks, on="frame")
    distances = np.hypot(pairs["x_x"] - pairs["x_y"], pairs["y_x"] - pairs["y_y"])
    assert (distances.groupby([pairs["frame"], pairs["thing"]]).min() < 3).mean() > 0.8
    options = {"source": str(tmp_path / "tracks.csv"), "time": "frame", "series": "track"}
    create_project(tmp_path / "q", options)
    assert ProjectFixture(tmp_path / "q").project.settings.modality.name == "sequence"


def test_what_if_starts_from_the_edited_state(toy_project, tmp_path):
    command = ("what-if", toy_project.clip, "--frame", 40, "--steps", 3, "--json")
    unedited = run_video_command(toy_project.root, *command, "-o", tmp_path / "a.mp4")["objects"]
    first, second = (record["object"] for record in unedited[:2])
    edits = ("--move", f"{first}:20,40", "--velocity", f"{first}:25,0", "--remove", second)
    edited = run_video_command(toy_project.root, *command, *edits, "-o", tmp_path / "b.gif")[
        "objects"
    ]
    assert [record["object"] for record in edited] == [
        first,
        *(record["object"] for record in unedited[2:]),
    ]
    assert edited[0]["path"][-1] == pytest.approx([27.5, 40], abs=1.5)
    assert (
        Clip(tmp_path / "a.mp4").metadata.frame_count
        == Image.open(tmp_path / "b.gif").n_frames
        == 4
    )


def test_what_was_runs_backward_from_a_clip_and_from_a_still(toy_project, tmp_path):
    summary = run_video_command(
        toy_project.root,
        "what-was",
        toy_project.clip,
        "--steps",
        2,
        "-o",
        tmp_path / "a.gif",
        "--json",
    )
    assert (summary["frame"], summary["step"]) == (69, -0.1)
    expected_positions = toy_project.truth.query("frame == 67")[["x", "y"]].to_numpy()
    final_positions = [
        record["path"][-1] for record in summary["objects"] if record["visible"] > 0.8
    ]
    assert np.median([np.hypot(*(expected_positions - end).T).min() for end in final_positions]) < 2
    next(Clip(toy_project.clip).decode_frames())[2].to_image().resize((256, 160)).save(
        tmp_path / "still.png"
    )
    command = ("what-was", tmp_path / "still.png", "-o", tmp_path / "b.gif", "--steps", 1)
    assert run_video_command(toy_project.root, *command, "--json")["frame"] is None
    assert "b.gif" in run_video_command(toy_project.root, *command)


@pytest.mark.parametrize(
    ("options", "code", "value"),
    [
        (["--frame", 70], "unknown_frame", "69"),
        (["--frame", 9, "--remove", 77], "unknown_object", "77"),
        (["--frame", 9, "--move", "1:500,1"], "invalid_edit", "128 by 80"),
        (["--steps", 250, "--samples", 16], "limit_exceeded", "4,000"),
        (["-o", "a.txt"], "unsupported_format", "a.txt"),
    ],
)
def test_invalid_request_is_rejected_and_writes_nothing(
    toy_project, tmp_path, options, code, value
):
    command = ("what-if", toy_project.clip, "-o", tmp_path / "a.gif", *options)
    error = run_video_command(toy_project.root, *command, expect=1)
    assert error.code == code
    assert value in str(error)
    assert not list(tmp_path.iterdir())


def test_non_finite_position_is_a_usage_error(toy_project, tmp_path):
    command = ("what-if", toy_project.clip, "-o", tmp_path / "a.gif", "--move", "1:nan,3")
    assert "1:nan,3" in run_video_command(toy_project.root, *command, expect=2)
    assert not list(tmp_path.iterdir())


def test_input_files_are_never_overwritten(toy_project):
    error = run_video_command(
        toy_project.root, "what-was", toy_project.clip, "-o", toy_project.clip, expect=1
    )
    assert error.code == "output_overlaps_input"
    assert (
        run_video_command(toy_project.root, "toy", toy_project.source_directory, expect=1).code
        == "output_exists"
    )


def test_missing_scene_models_error_names_the_setting(video_project_template, tmp_path):
    fixture = video_project_template
    error = run_video_command(
        fixture.root,
        "track",
        fixture.source_directory / "0.mp4",
        "-o",
        tmp_path / "a.csv",
        expect=1,
    )
    assert error.code == "missing_scene_models"
    assert "video.scenes" in str(error)


def test_clips_without_motion_are_rejected(tmp_path):
    clip = Blob.from_path(
        "a.mp4", write_test_video(tmp_path / "a.mp4", make_indexed_frames(30, step=0))
    )
    with raises_code("insufficient_motion", error_class=TrainingError):
        SceneTraining([clip], VideoSettings(), 0).steps["finder"]()


def test_scene_models_run_without_torch_and_are_rejected_if_altered(toy_project, tmp_path):
    fixture = toy_project.copy_to(tmp_path / "project")
    command = ["what-was", toy_project.clip, "--frame", 5, "--steps", 1, "-o", tmp_path / "a.gif"]
    program = "import sys; sys.modules['torch'] = None; from oddmill.cli.main import main; main()"
    subprocess.check_call(
        [sys.executable, "-c", program, "-C", fixture.root, "video", *map(str, command)]
    )
    (fixture.versions.get_version(1).directory / "record/scene/finder.onnx").write_bytes(b"other")
    error = run_video_command(fixture.root, *command, expect=1)
    assert error.code == "altered_file"
    assert "finder.onnx" in str(error)


def test_adaptive_scores_are_independent_of_block_size_and_frame_range(toy_project, monkeypatch):
    scorer = oddmill.load(toy_project.root)
    frame_scores = scorer.score_clip(Blob.from_path("a", toy_project.clip))
    is_fresh = np.diff(frame_scores.scores, prepend=np.nan) != 0
    assert 0.1 < is_fresh.mean() < 0.7
    independent_scores = scorer.score_batch(frame_scores.values)
    np.testing.assert_allclose(
        frame_scores.scores[is_fresh], independent_scores[is_fresh], atol=1e-3
    )
    monkeypatch.setattr(windows, "_BLOCK_FRAMES", 3)
    np.testing.assert_allclose(
        scorer.score(toy_project.clip)["score"], frame_scores.scores, atol=1e-3
    )
    range_scores = [maps.score for maps in scorer.maps(toy_project.clip, range(41, 47))]
    np.testing.assert_allclose(range_scores, frame_scores.scores[41:47], atol=1e-3)


def test_iter_frames_with_maps_reports_the_scores_in_chunks(toy_project, monkeypatch):
    monkeypatch.setattr("oddmill.modalities.video.scorer._OVERLAY_BLOCKS_PER_CHUNK", 2)
    scorer = oddmill.load(toy_project.root)
    clip = Blob.from_path("a", toy_project.clip)
    chunks = []
    observed = [
        (frame[0], maps.frame, maps.score)
        for frame, maps in scorer.iter_frames_with_maps(clip, chunks.append)
    ]
    expected = scorer.score_clip(clip).scores
    np.testing.assert_allclose(observed, np.c_[range(70), range(70), expected], atol=1e-3)
    assert [len(frame_scores.scores) for frame_scores in chunks] == [32, 32, 6]
    np.testing.assert_allclose(
        np.concatenate([frame_scores.scores for frame_scores in chunks]), expected, atol=1e-3
    )


def test_what_if_accepts_a_frame_without_objects(toy_project, tmp_path):
    backgrounds_path = (
        toy_project.versions.get_version(1).directory / "record/scene/backgrounds.png"
    )
    Image.open(backgrounds_path).crop((0, 0, 128, 80)).save(tmp_path / "empty.png")
    command = ("what-if", tmp_path / "empty.png", "--steps", 1, "-o", tmp_path / "a.gif")
    assert run_video_command(toy_project.root, *command, "--json")["objects"] == []
    assert "a.gif" in run_video_command(toy_project.root, *command)


@pytest.mark.long
def test_scene_models_and_sampling_policy_are_reproducible(toy_project):
    assert reproduce_version(toy_project.versions, 1)["identical"]
