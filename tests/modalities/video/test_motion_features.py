from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from oddmill.cli.video import video
from oddmill.demo.aurora_scene import (
    Actor,
    Scene,
    make_incident_scene,
    make_normal_scene,
    render_scene,
)
from oddmill.errors import DataError
from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.motion.features import compute_motion_features
from support.video import make_indexed_frames, write_bouncing_shapes_video, write_test_video


def measure_scene(scene, directory, **options):
    render_scene(scene, directory / "scene.mp4", **options)
    return compute_motion_features(Clip(directory / "scene.mp4"))


@pytest.mark.parametrize("seed", range(6))
def test_blobs_and_active_seconds_are_counted(tmp_path, seed):
    blob_count, active_seconds = write_bouncing_shapes_video(tmp_path / "a.mp4", seed)
    features = compute_motion_features(Clip(tmp_path / "a.mp4"))
    assert (features.blobs, features.active_sec) == (
        blob_count,
        pytest.approx(active_seconds, abs=0.5),
    )


@pytest.mark.long
def test_counts_are_accurate_over_200_clips(tmp_path):
    blob_matches = []
    duration_matches = []
    for seed in range(1_000, 1_200):
        blob_count, active_seconds = write_bouncing_shapes_video(tmp_path / "a.mp4", seed)
        features = compute_motion_features(Clip(tmp_path / "a.mp4"))
        blob_matches.append(features.blobs == blob_count)
        duration_matches.append(abs(features.active_sec - active_seconds) <= 0.5)
    print(f"accuracy: blobs {np.mean(blob_matches):.1%}, seconds {np.mean(duration_matches):.1%}")
    assert min(np.mean(blob_matches), np.mean(duration_matches)) >= 0.93


def test_features_are_invariant_to_size_rate_noise_and_compression(tmp_path):
    scene = make_normal_scene(1)
    fine = measure_scene(scene, tmp_path, size=(320, 200), frame_rate=15, noise=0)
    coarse = measure_scene(scene, tmp_path, size=(128, 80), frame_rate=5, noise=6, quality=30)
    assert fine.blobs == coarse.blobs == scene.person_count
    assert [fine.active_sec, coarse.active_sec] == pytest.approx(
        [scene.active_seconds] * 2, abs=0.5
    )
    assert coarse.motion == pytest.approx(fine.motion, rel=0.25)
    assert coarse.brightness == pytest.approx(fine.brightness, abs=1)


def test_illumination_changes_and_noise_are_not_motion(tmp_path):
    scene = Scene(5, (), ((1, 1.0), (1.01, 0.5), (2, 0.5), (4, 1.1)))
    features = measure_scene(scene, tmp_path, noise=8)
    assert (features.motion, features.blobs, features.active_sec) == (0, 0, 0)


def test_single_intruder_is_one_blob_with_its_active_time(tmp_path):
    scene = make_incident_scene(0)
    features = measure_scene(scene, tmp_path)
    assert (features.blobs, features.active_sec) == (
        1,
        pytest.approx(scene.active_seconds, abs=0.5),
    )


def test_each_actor_of_a_long_clip_counts_once_even_after_a_pause(tmp_path):
    scene = make_normal_scene(2, seconds=70)
    pausing_actor = Actor(
        ((10, -0.03, 0.5), (12, 0.4, 0.5), (55, 0.4, 0.5), (58, 1.03, 0.5)), (20, 20, 40)
    )
    scene = replace(scene, actors=(*scene.actors, pausing_actor))
    features = measure_scene(scene, tmp_path, size=(128, 80))
    assert (features.blobs, features.active_sec) == (
        scene.person_count,
        pytest.approx(scene.active_seconds, abs=1),
    )


def test_fingerprint_command_reports_a_truncated_clip_and_writes_the_others(tmp_path):
    directory = tmp_path / "clips"
    output_path = tmp_path / "clips.csv"
    directory.mkdir()
    write_test_video(directory / "one-frame.mp4", [np.full((48, 64), 128, np.uint8)])
    (directory / "cut.mkv").write_bytes(
        write_test_video(directory / "whole.mkv", make_indexed_frames(20)).read_bytes()[:-200]
    )
    result = CliRunner().invoke(video, ["fingerprint", str(directory), "-o", str(output_path)])
    assert result.exit_code == 1
    assert isinstance(result.exception, DataError)
    assert result.exception.code == "unreadable_inputs"
    assert "cut.mkv" in str(result.exception)
    assert "whole.mkv" not in str(result.exception)
    rows = pd.read_csv(output_path, index_col="path")
    assert list(rows) == ["motion", "blobs", "active_sec", "brightness"]
    assert list(rows.index) == ["one-frame.mp4", "whole.mkv"]
    assert rows.loc["one-frame.mp4"].tolist() == pytest.approx([0, 0, 0, 50], abs=1)
