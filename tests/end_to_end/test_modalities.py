"""One journey for every modality, including one that a package outside oddmill registers."""

import ast
import base64
import json
import os
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest

from oddmill.demo.aurora_scene import make_incident_scene, render_scene
from oddmill.modality import list_modalities
from support import (
    REPOSITORY_ROOT,
    ProjectFixture,
    make_clip_table,
    run_command,
    run_scoring_server,
)
from support.images import write_plate_images
from support.timeseries import inject_anomaly, make_pump_series

PLUGIN_DIRECTORY = REPOSITORY_ROOT / "tests/support/plugin"
MLFLOW_PROGRAM = """
import json, sys
sys.modules.update(dict.fromkeys(sys.argv[3:]))
import mlflow, pandas
model = mlflow.pyfunc.load_model(sys.argv[1])
with open(sys.argv[2]) as file:
    print(json.dumps(model.predict(pandas.DataFrame(json.load(file)))["score"].tolist()))
"""


@dataclass
class Scenario:
    """A project with a champion, and an input with an anomaly, as a path and as JSON records."""

    fixture: ProjectFixture
    input_path: object
    records: list
    environment: dict = field(default_factory=dict)

    def score_by_command(self):
        output_path = self.fixture.root.parent / "scores.csv"
        self.fixture.run_cli("score", self.input_path, "-o", output_path, **self.environment)
        return pd.read_csv(output_path)


def make_table_scenario(fixture, frame):
    path = fixture.root.parent / "input.csv"
    frame.to_csv(path, index=False)
    return Scenario(fixture, path, json.loads(pd.read_csv(path).to_json(orient="records")))


def make_file_scenario(fixture, directory, field_name, **environment):
    contents = [path.read_bytes() for path in sorted(directory.iterdir())]
    records = [{field_name: base64.b64encode(content).decode()} for content in contents]
    return Scenario(fixture, directory, records, environment)


def write_waveforms(directory, seeds, cycles=2):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        phases = np.arange(32) * 2 * np.pi * cycles / 32 + rng.uniform(0, 6)
        np.savetxt(directory / f"{seed}.wave", np.sin(phases) + rng.normal(0, 0.05, 32))


def make_plugin_scenario(directory):
    search_path = filter(None, [str(PLUGIN_DIRECTORY), os.environ.get("PYTHONPATH")])
    environment = {"PYTHONPATH": os.pathsep.join(search_path)}
    fixture = ProjectFixture(directory / "project")
    write_waveforms(fixture.source_directory, range(150))
    (fixture.source_directory / "broken.wave").write_text("not numbers")
    run_command("init", fixture.root, "--data", fixture.source_directory, **environment)
    assert fixture.run_cli_json("run", **environment)["champion"]["version"] == 1
    assert fixture.run_cli_json("batch", "list", **environment)[0]["quarantined"] == 1
    write_waveforms(directory / "input", range(200, 210))
    write_waveforms(directory / "input", [300], cycles=7)
    return make_file_scenario(fixture, directory / "input", "waveform", **environment)


@pytest.fixture(scope="module", params=["table", "sequence", "images", "video", "waveforms"])
def scenario(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)

    def copy_project(template):
        return request.getfixturevalue(template).copy_to(directory / "project")

    match request.param:
        case "table":
            frame = make_clip_table(30, 7, 90_000, intruders=1)
            return make_table_scenario(copy_project("one_version_template"), frame)
        case "sequence":
            frame, _ = inject_anomaly(make_pump_series(60, 7), "flow", 50, 55, 15)
            return make_table_scenario(copy_project("sequence_project_template"), frame)
        case "images":
            write_plate_images(directory / "input", range(500, 504))
            write_plate_images(directory / "input", [600], directory / "masks")
            fixture = copy_project("image_project_template")
            return make_file_scenario(fixture, directory / "input", "image")
        case "video":
            render_scene(make_incident_scene(101), directory / "input/intruder.mp4")
            fixture = copy_project("video_project_template")
            return make_file_scenario(fixture, directory / "input", "clip")
    return make_plugin_scenario(directory)


def test_the_command_and_the_server_agree_and_the_project_verifies(scenario):
    fixture = scenario.fixture
    expected = scenario.score_by_command()
    assert 0 < expected["is_anomaly"].sum() < len(expected)

    with run_scoring_server(fixture, **scenario.environment) as client:
        response = client.post("/score", json=scenario.records).raise_for_status().json()
        assert client.get("/openapi.json").json()["components"]["schemas"]["Record"]["required"]
    served = pd.DataFrame(response["predictions"])
    np.testing.assert_allclose(served["score"], expected["score"], atol=1e-4)
    assert served["is_anomaly"].tolist() == expected["is_anomaly"].tolist()

    prediction_id = served["prediction_id"].iloc[-1]
    lineage = fixture.run_cli_json("lineage", "--prediction", prediction_id, **scenario.environment)
    assert lineage["version"] == response["model_version"] == 1
    assert fixture.run_cli_json("verify", **scenario.environment)["ok"]


@pytest.mark.long
def test_mlflow_scores_without_torch_and_a_built_in_modality_without_oddmill(scenario):
    records_path = scenario.fixture.root.parent / "records.json"
    records_path.write_text(json.dumps(scenario.records))
    [model_directory] = scenario.fixture.root.glob("mlflow/artifacts/*/artifacts/model-1")
    blocked_modules = ["torch"] if scenario.environment else ["torch", "oddmill"]
    arguments = ["-c", MLFLOW_PROGRAM, model_directory, records_path, *blocked_modules]
    result = run_command(*arguments, program="python", **scenario.environment)
    expected = scenario.score_by_command()["score"]
    np.testing.assert_allclose(json.loads(result.stdout), expected, atol=1e-4)


@pytest.mark.long
def test_a_version_is_reproduced(scenario):
    assert scenario.fixture.run_cli_json("reproduce", 1, **scenario.environment)["reproduced"]


def test_no_modality_name_is_compared_outside_the_modalities():
    names = {modality.name for modality in list_modalities()}
    comparisons = []
    for path in [*REPOSITORY_ROOT.glob("src/**/*.py"), *REPOSITORY_ROOT.glob("flows/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Compare | ast.MatchValue) and "modalities" not in path.parts:
                constants = {n.value for n in ast.walk(node) if isinstance(n, ast.Constant)}
                if constants & names:
                    comparisons.append(f"{path}:{node.lineno}")
    assert comparisons == []
