"""Methods that are registered by entry points: the documented example, and failing ones."""

import re
import sys

import pytest

import oddmill
from oddmill.errors import SettingsError, TrainingError
from oddmill.training.methods import make_method
from support import REPOSITORY_ROOT, make_clip_table, query_sqlite, raises_code

FAILING_METHODS_SOURCE = """
import torch
from oddmill.detectors.base import Detector
from oddmill.encoders.infonce import InfoNCE

class Raises(Detector):
    def build(self, x, anomalies):
        raise MemoryError("too wide")

class _Nan(torch.nn.Module):
    def forward(self, x):
        return x.sum(1) * float("nan")

class GivesNan(Detector):
    def build(self, x, anomalies):
        return _Nan()

class Collapses(InfoNCE):
    def network(self, width, anomalies):
        network = super().network(width, anomalies)
        # The remaining variation still ranks rows well, so only the collapse check rejects it.
        network.register_forward_hook(lambda module, x, z: 1 + 1e-6 * z.tanh())
        return network
"""
ENTRY_POINTS = """
[oddmill.detectors]
raises = failing_methods:Raises
nan = failing_methods:GivesNan
farthest = my_methods:FarthestColumn
[oddmill.encoders]
collapses = failing_methods:Collapses
denoising = my_methods:Denoising
"""


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    directory = tmp_path / "installed"
    (directory / "my_methods-1.0.dist-info").mkdir(parents=True)
    (directory / "my_methods-1.0.dist-info/METADATA").write_text(
        "Metadata-Version: 2.1\nName: my_methods\nVersion: 1.0\n"
    )
    (directory / "my_methods-1.0.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    (directory / "failing_methods.py").write_text(FAILING_METHODS_SOURCE)
    documentation = (REPOSITORY_ROOT / "docs/development.md").read_text()
    (directory / "my_methods.py").write_text(
        re.search(r"```python\n(.*?)```", documentation, re.DOTALL)[1]
    )
    monkeypatch.syspath_prepend(directory)
    yield directory
    sys.modules.pop("my_methods", None)


def test_documented_example_trains_exports_and_detects_the_anomaly(plugin_directory):
    frame = make_clip_table(200, intruders=1)
    scorer = oddmill.fit(frame, training={"candidates": ["denoising+knn & farthest"]})
    assert 200 in scorer.score(frame)["score"].nlargest(4).index


def test_failed_candidates_are_reported_and_the_others_complete(plugin_directory, project_fixture):
    project_fixture.update_settings(
        training={
            "candidates": ["raises", "nan", "collapses+knn", "knn"],
            "methods": {"collapses": {"steps": 5}},
        }
    )
    project_fixture.run_pipeline()
    leaderboard = project_fixture.versions.get_version(2).read_record("evaluation")["leaderboard"]
    assert leaderboard["winner"] == "knn"
    failures = leaderboard["failures"]
    assert failures.keys() == {"raises", "nan", "collapses+knn"}
    assert failures["raises"] == "MemoryError: too wide"
    x = make_clip_table(100).drop(columns="clip").to_numpy(float)
    with raises_code("non_finite_scores") as raised:
        make_method("detectors", "nan", 0, {}).fit(x)
    assert failures["nan"] == str(raised.value)
    with raises_code("encoder_collapsed") as raised:
        make_method("encoders", "collapses", 0, {"steps": 5}).fit(x)
    assert "collapses" in failures["collapses+knn"]
    assert str(raised.value) in failures["collapses+knn"]
    failed_runs = query_sqlite(
        project_fixture.root / "mlflow/mlflow.db", "SELECT name FROM runs WHERE status = 'FAILED'"
    )
    assert len(failed_runs) == 4
    assert ("encoder collapses",) in failed_runs


def test_editing_a_plugin_triggers_retraining(plugin_directory, project_fixture):
    project_fixture.update_settings(training={"candidates": ["farthest"]})
    project_fixture.run_pipeline()
    assert project_fixture.run_pipeline() == []
    with (plugin_directory / "my_methods.py").open("a") as file:
        file.write("# edited\n")
    assert "fit" in project_fixture.run_pipeline()


def test_error_lists_the_candidates_if_all_fail(plugin_directory):
    with raises_code("all_candidates_failed", "raises: MemoryError", error_class=TrainingError):
        oddmill.fit(make_clip_table(50), training={"candidates": ["raises"]})


@pytest.mark.parametrize(
    ("training", "code", "values"),
    [
        ({"candidates": ["infonce+kn"]}, "unknown_method", ["'kn'", "'knn'"]),
        ({"methods": {"knn": {"kk": 3}}}, "unknown_setting", ["training.methods.knn.kk"]),
        (
            {"methods": {"knn": {"k": "three"}}},
            "invalid_setting",
            ["training.methods.knn.k", 5, "'three'"],
        ),
    ],
)
def test_invalid_method_or_parameter_is_rejected(training, code, values):
    with raises_code(code, *values, error_class=SettingsError):
        oddmill.fit(make_clip_table(50), training=training)
