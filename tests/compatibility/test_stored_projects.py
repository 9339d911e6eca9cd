"""Projects that a released commit stored must remain fully usable with the current code.

Each test runs the released code through its command line, with the installed libraries. To cover a
new format version, add its commit to `RELEASED_COMMITS`.
"""

import base64
import compileall
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from oddmill.demo.aurora_scene import make_normal_scene, render_scene
from support import REPOSITORY_ROOT, ProjectFixture, make_clip_table, run_command, skip_or_fail
from support.images import save_tiny_backbone, write_plate_images
from support.timeseries import make_pump_series

RELEASED_COMMITS = {"format-1": "8e572cb"}
SCORE_TOLERANCE = 1e-5

MLFLOW_PROGRAM = """
import json, sys
sys.modules["oddmill"] = sys.modules["torch"] = None
import mlflow, pandas
model = mlflow.pyfunc.load_model(sys.argv[1])
print(json.dumps(model.predict(pandas.read_csv(sys.argv[2]))["score"].tolist()))
"""


def write_table(path, seed):
    make_clip_table(1_200, seed, 10_000 * seed).to_csv(path.with_suffix(".csv"), index=False)


def write_segmented_table(path, seed):
    frame = make_clip_table(1_400, seed, 10_000 * seed)
    frame["site"] = np.resize(["north", "south"], len(frame))
    frame["brightness"] += 30 * (frame["site"] == "north")
    frame.to_csv(path.with_suffix(".csv"), index=False)


def write_sequence(path, seed):
    make_pump_series(seed=seed, start=300 * seed).to_csv(path.with_suffix(".csv"), index=False)


def write_images(path, seed):
    write_plate_images(path, range(1_000 * seed, 1_000 * seed + (110 if seed == 1 else 20)))


def write_videos(path, seed):
    for index in range(12 if seed == 1 else 1):
        render_scene(make_normal_scene(100 * seed + index), path / f"{index}.mp4", (128, 96), 10)


@dataclass(frozen=True)
class Scenario:
    """`write_batch(path, seed)` writes one batch, as a CSV file or a directory of media files.

    `media_column` is the MLflow input column of such files. `released_requirements` are the
    libraries that the released code needs in place of the installed ones.
    """

    write_batch: object
    init_options: tuple = ()
    settings: dict = field(default_factory=lambda: {"training": {"candidates": ["default"]}})
    media_column: str | None = None
    released_requirements: tuple = ()


SCENARIOS = {
    "table": Scenario(write_table, ("--id", "clip")),
    "segmented-table": Scenario(write_segmented_table, ("--id", "clip", "--per", "site")),
    "sequence": Scenario(write_sequence, ("--time", "at", "--series", "pump", "--ordered")),
    "images": Scenario(
        write_images,
        settings={"training": {"budget": 0.1}, "images": {"backbone": "backbone", "size": 112}},
        media_column="image",
    ),
    "video": Scenario(
        write_videos,
        settings={
            "training": {"candidates": ["default"], "methods": {"next-frame": {"steps": 50}}}
        },
        media_column="clip",
        released_requirements=("av<19",),
    ),
}


def extract_release(commit, directory, requirements):
    """Return the environment in which Python imports that commit's code."""
    archive = subprocess.run(
        ["git", "archive", commit, "src", "flows"],
        cwd=REPOSITORY_ROOT,
        capture_output=True,
        check=False,
    )
    if archive.returncode:
        skip_or_fail(f"commit {commit} is not in this clone; run `git fetch --unshallow`")
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(directory)
    compileall.compile_dir(directory, quiet=1)
    if requirements:
        target = ["--python", sys.executable, "--target", directory / "libraries"]
        run_command("pip", "install", "--no-deps", *target, *requirements, program="uv")
    search_path = os.pathsep.join(str(directory / name) for name in ("src", "flows", "libraries"))
    # The released code calls functions that the libraries have deprecated since.
    environment = {"PYTHONPATH": search_path, "PYTHONWARNINGS": "ignore"}
    import_result = run_command(
        "-c", "import oddmill; print(oddmill.__file__)", program="python", **environment
    )
    assert Path(import_result.stdout.strip()).is_relative_to(directory)
    return environment


def score_input(fixture, source, *options, **environment):
    output_path = fixture.root.parent / "scores.csv"
    fixture.run_cli("score", source, "-o", output_path, *options, **environment)
    return pd.read_csv(output_path)


def train_and_promote(fixture, scenario, seed, **environment):
    """Add a batch, run, and make the new pooled version the champion. Return its number."""
    scenario.write_batch(fixture.source_directory / f"batch-{seed}", seed)
    fixture.run_cli("run", **environment)
    state = fixture.ledger_state
    if state.champion != state.latest:
        fixture.run_cli("promote", state.latest, "--force", "--reason", "test", **environment)
    return state.latest


def store_project(fixture, scenario, source, environment):
    """Store two pooled versions, labels, a rollback and predictions, and return the scores."""
    fixture.source_directory.mkdir(parents=True)
    scenario.write_batch(fixture.source_directory / "batch-1", 1)
    run_command(
        "init",
        fixture.root,
        "--data",
        fixture.source_directory,
        *scenario.init_options,
        **environment,
    )
    if "images" in scenario.settings:
        save_tiny_backbone(fixture.root / "backbone")
    fixture.update_settings(**scenario.settings)
    fixture.run_cli("run", **environment)

    labels = score_input(fixture, source, **environment).nlargest(4, "score")[["prediction_id"]]
    labels["label"] = ["fault", "fault", "normal", "normal"]
    labels.to_csv(fixture.root.parent / "labels.csv", index=False)
    fixture.run_cli("label", fixture.root.parent / "labels.csv", **environment)
    assert train_and_promote(fixture, scenario, 2, **environment) > 1
    fixture.run_cli("rollback", "--reason", "test", **environment)
    return score_input(fixture, source, **environment)


def write_mlflow_input(source, media_column):
    if media_column is None:
        return source
    encoded = [base64.b64encode(path.read_bytes()).decode() for path in sorted(source.iterdir())]
    pd.DataFrame({media_column: encoded}).to_csv(source.with_suffix(".csv"), index=False)
    return source.with_suffix(".csv")


def read_history(fixture, **environment):
    """Return the ledger entries without `summary`, which is formatted for display, not stored."""
    entries = fixture.run_cli_json("history", "-n", 0, **environment)
    return [{key: value for key, value in entry.items() if key != "summary"} for entry in entries]


def assert_scores_match(actual, expected):
    np.testing.assert_allclose(actual["score"], expected["score"], rtol=0, atol=SCORE_TOLERANCE)
    columns = ["model_version", "is_anomaly"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns])


@pytest.mark.parametrize("release", RELEASED_COMMITS)
@pytest.mark.parametrize(
    "scenario_name",
    [pytest.param(name, marks=[] if name == "table" else pytest.mark.long) for name in SCENARIOS],
)
def test_a_released_project_opens_with_the_current_code(tmp_path, release, scenario_name):
    scenario = SCENARIOS[scenario_name]
    released = extract_release(
        RELEASED_COMMITS[release], tmp_path / "release", scenario.released_requirements
    )
    scenario.write_batch(tmp_path / "input", 9)
    [source] = tmp_path.glob("input*")
    fixture = ProjectFixture(tmp_path / "project")
    expected = store_project(fixture, scenario, source, released)
    versions = range(
        1, max(state.latest for state in fixture.versions.ledger.get_states().values()) + 1
    )
    expected_by_version = {
        version: score_input(fixture, source, "--version", version, "--no-log", **released)
        for version in versions
    }
    expected_history = read_history(fixture, **released)

    assert fixture.run_cli_json("verify")["ok"]
    assert read_history(fixture) == expected_history
    assert_scores_match(score_input(fixture, source), expected)
    for version, scores in expected_by_version.items():
        assert_scores_match(score_input(fixture, source, "--version", version, "--no-log"), scores)
    prediction = expected.iloc[0]
    lineage = fixture.run_cli_json("lineage", "--prediction", prediction["prediction_id"])
    assert lineage["version"] == prediction["model_version"]

    # A stored version carries its own scoring code, which runs on the libraries that it pins.
    model_input = write_mlflow_input(source, scenario.media_column)
    arguments = ["-c", MLFLOW_PROGRAM, fixture.versions.get_version(1).directory, model_input]
    output = run_command(*arguments, program="python", **released).stdout
    np.testing.assert_allclose(
        sorted(json.loads(output)), sorted(expected_by_version[1]["score"]), atol=SCORE_TOLERANCE
    )

    assert train_and_promote(fixture, scenario, 3) not in versions
    fixture.run_cli("rollback", "--reason", "test")
    assert fixture.ledger_state.champion == 1
    assert_scores_match(
        score_input(fixture, source, "--version", 1, "--no-log"), expected_by_version[1]
    )
    assert fixture.run_cli_json("verify")["ok"]
