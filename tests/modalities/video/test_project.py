import re
import shutil
import subprocess
import sys
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import oddmill
from oddmill.audit.reproduce import reproduce_version
from oddmill.audit.verify import verify_project
from oddmill.dataset.rows import LABEL, load_feature_batch
from oddmill.errors import DataError
from oddmill.io.directories import SampleFile
from oddmill.io.parse_options import ParseOptions
from oddmill.io.readers import read_table_file
from oddmill.io.writers import TableWriter
from oddmill.modalities.batch import ScoringOptions
from oddmill.modalities.video.decoding import windows
from oddmill.modalities.video.decoding.clip import Clip, open_clip_blob
from oddmill.modalities.video.inputs import load_frame_windows
from oddmill.pipeline.creation import create_project
from oddmill.pipeline.graph import STAGES
from oddmill.pipeline.run import PipelineRun
from oddmill.registry.batches import read_admitted_data, read_latest_snapshot
from oddmill.scoring.batch import score_source
from support import ProjectFixture, raises_code, run_command, run_scoring_server, wait_until


def write_frame_directory(clip, directory):
    directory.mkdir()
    for index, _, frame in Clip(clip).decode_frames():
        frame.to_image().save(directory / f"{index}.bmp")
    return directory


@pytest.fixture
def video_project(video_project_template, tmp_path):
    return video_project_template.copy_to(tmp_path / "project")


@pytest.mark.long
def test_truncated_clip_is_quarantined_and_version_reproduces_without_the_source(video_project):
    [quarantine] = (video_project.root / "reports/quarantine").iterdir()
    [reason] = pd.read_csv(quarantine)["reason"]
    assert reason.startswith("cut.mp4") and "truncated" in reason
    assert read_admitted_data(video_project.project).row_count == 12 * 60
    shutil.rmtree(video_project.source_directory)
    assert reproduce_version(video_project.versions, 1)["identical"]
    assert verify_project(video_project.project).problems == []


def test_score_command_writes_frames_events_timelines_and_overlays(video_project, tmp_path):
    input_directory = video_project.root / "tonight"
    is_anomaly = np.load(video_project.root / "truth.npy")
    shutil.copyfile(video_project.source_directory / "cut.mp4", input_directory / "cut.mp4")
    output_options = [
        "--timeline",
        tmp_path / "drawn",
        "--overlay",
        tmp_path / "drawn",
        "--explain",
    ]
    result = video_project.run_cli(
        "score", input_directory, "--events", tmp_path / "events.csv", *output_options, expect=1
    )
    assert "cut.mp4" in result.stderr and "truncated" in result.stderr
    rows = pd.read_csv(StringIO(result.stdout))
    assert rows.iloc[0].dropna().index.tolist() == ["path", "model_version"]
    rows = rows[1:].astype({"is_anomaly": bool})
    assert rows["frame"].tolist() == list(range(len(is_anomaly)))
    assert rows["is_anomaly"][is_anomaly].mean() > 0.6
    assert (rows["left"].notna() == rows["is_anomaly"]).all()
    assert not rows["is_anomaly"][: is_anomaly.argmax()].any()
    event = pd.read_csv(tmp_path / "events.csv").sort_values("alarms").iloc[-1]
    seconds = rows["seconds"][is_anomaly]
    assert [event.start, event.end] == pytest.approx([seconds.min(), seconds.max()], abs=1.5)
    assert Image.open(tmp_path / "drawn/intruder.png").width > 1_000
    assert (
        Clip(tmp_path / "drawn/intruder.mp4").metadata
        == Clip(input_directory / "intruder.mp4").metadata
    )


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".tsv"])
def test_chunked_output_equals_in_memory_scores(video_project, tmp_path, monkeypatch, suffix):
    input_directory = video_project.root / "tonight"
    path = tmp_path / f"rows{suffix}"
    shutil.copyfile(video_project.source_directory / "cut.mp4", input_directory / "cut.mp4")
    scorer = oddmill.load(video_project.root)
    expected = scorer.score(input_directory / "intruder.mp4")
    monkeypatch.setattr(windows, "_BLOCK_FRAMES", 25)
    monkeypatch.setattr("oddmill.modalities.video.scorer._BLOCKS_PER_CHUNK", 2)
    with TableWriter(path) as table:
        scored = score_source(
            video_project.project,
            input_directory,
            None,
            ScoringOptions(explain=True, sink=table.write),
        )
    written = read_table_file(path, path.name, ParseOptions()).frame
    assert (len(scored.frame), len(written)) == (0, 1 + len(expected))
    np.testing.assert_allclose(
        written["score"].iloc[1:].astype(float), expected["score"], atol=1e-3
    )
    pd.testing.assert_frame_equal(
        scored.events, scorer.events(expected), atol=1e-3, check_dtype=False
    )


def test_scores_agree_across_input_types_maps_and_mlflow(video_project, tmp_path):
    scorer = oddmill.load(video_project.root)
    clip = video_project.root / "tonight/intruder.mp4"
    expected = scorer.score(clip)["score"]
    assert scorer.score(clip.read_bytes())["score"].equals(expected)
    assert (
        scorer.score(write_frame_directory(clip, tmp_path / "frames"))["score"].corr(expected)
        > 0.98
    )
    maps = list(scorer.maps(clip, range(70, 73)))
    assert [frame_maps.score for frame_maps in maps] == pytest.approx(
        expected[70:73].tolist(), abs=1e-3
    )
    assert maps[0].surprise.shape == maps[0].uncertainty.shape == (5, 8)

    program = (
        "import sys; sys.modules['torch'] = sys.modules['oddmill'] = None\n"
        "import mlflow, pandas\n"
        "rows = pandas.DataFrame({'clip': [open(sys.argv[2], 'rb').read()]})\n"
        "print(mlflow.pyfunc.load_model(sys.argv[1]).predict(rows)['score'].max())"
    )
    model = shutil.copytree(video_project.versions.get_version(1).directory, tmp_path / "model")
    assert (
        float(subprocess.check_output([sys.executable, "-c", program, model, clip]))
        == expected.max()
    )


@pytest.mark.long
def test_server_scores_clips_and_a_labeled_frame_is_ingested(video_project, tmp_path):
    clip = (video_project.root / "tonight/intruder.mp4").read_bytes()
    expected = oddmill.load(video_project.root).score(clip)
    with run_scoring_server(video_project) as client:
        response_body = client.post(
            "/score?explain=true", files={"file": ("yard.mp4", clip)}
        ).json()
        assert [p["score"] for p in response_body["predictions"]] == expected["score"].tolist()
        assert response_body["predictions"][71]["frame"] == 71
        assert response_body["events"][0].keys() >= {"id", "start", "end"}
        for body, code in (
            (clip[:-500], "truncated_file"),
            (b"#EXTM3U\nother.ts\n", "unsupported_format"),
        ):
            response = client.post("/score", content=body, headers={"content-type": "video/mp4"})
            assert (response.status_code, response.json()["code"]) == (422, code)
        wait_until(lambda: list(video_project.root.glob("predictions/files/*/[!.]*")))

    (tmp_path / "a.csv").write_text(
        f"prediction_id,label\n{response_body['predictions'][71]['prediction_id']},intruder\n"
    )
    (tmp_path / "b.csv").write_text("path,frame,label\n1.mp4,3,normal\n")
    for name in ("a.csv", "b.csv"):
        video_project.run_cli("label", tmp_path / name)
    video_project.update_settings(
        training={"candidates": ["scene-memory"]}, validation={"incident_rate": 1}
    )
    video_project.run_pipeline()
    rows = pd.concat(
        video_project.project.partition_store.read_admitted(
            read_admitted_data(video_project.project)
        )
    )
    labeled_rows = rows.dropna(subset=LABEL)[["path", "frame", LABEL]]
    assert labeled_rows.to_numpy().tolist() == [["1.mp4", 3, ""], ["yard.mp4", 71, "intruder"]]
    assert video_project.last_verdict["evidence"]["challenger"] == 2


def test_frame_directories_are_archived_and_require_a_frame_rate(video_project_template, tmp_path):
    fixture = ProjectFixture(tmp_path)
    fixture.source_directory.mkdir()
    for name in "01":
        write_frame_directory(
            video_project_template.source_directory / f"{name}.mp4", fixture.source_directory / name
        )
    create_project(fixture.root, {"source": str(fixture.source_directory), "frame_rate": 10})
    run = PipelineRun(fixture.project)
    with run.lock_project():
        run.run_stage_if_stale(STAGES[0])
    expected_windows = load_frame_windows(
        load_feature_batch(read_stored_batch(fixture), fixture.project.settings.data_schema)
    )
    shutil.rmtree(fixture.project.paths.cache)
    shutil.move(fixture.source_directory / "0", tmp_path / "moved")
    assert len(expected_windows) == 60 + 90
    assert (
        load_frame_windows(
            load_feature_batch(read_stored_batch(fixture), fixture.project.settings.data_schema)
        )
        == expected_windows
    ).all()
    with raises_code("missing_frame_rate", error_class=DataError):
        open_clip_blob(SampleFile("moved", tmp_path / "moved"), None)


def read_stored_batch(fixture):
    return fixture.project.partition_store.read_batch(
        read_latest_snapshot(fixture.project).batches[0]
    )


@pytest.mark.long
def test_video_demo_detects_the_intruder(tmp_path):
    stdout = run_command("demo", "--video", cwd=tmp_path).stdout
    assert int(re.search(r"(\d+)% of", stdout)[1]) >= 90
    assert (tmp_path / "aurora-video-demo/reports/tonight/intruder.mp4").exists()
