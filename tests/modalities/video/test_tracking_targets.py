"""The accuracy targets in docs/results.md, measured with the benchmark code."""

from types import SimpleNamespace

import pytest

import adaptive
import scenes
from oddmill.modalities.video.tracking.training import ADAPTIVE_SEARCH_RADIUS

pytestmark = pytest.mark.long

ROOM = 11


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    directory = tmp_path_factory.mktemp("room")
    models = scenes.trained(scenes.episodes(ROOM, 0, 20, directory), ROOM)
    return SimpleNamespace(models=models, plain=scenes.episodes(ROOM, 500, 20, directory))


def test_scene_models_meet_their_targets(room, tmp_path):
    metrics = scenes.measured(room.models, scenes.episodes(ROOM, 0, 6, tmp_path), room.plain)
    assert metrics["rank correlation"] >= 0.6
    assert metrics["deviation, erratic"] > 1.3 * metrics["deviation, steady"]
    assert metrics["identity kept"] >= 0.9
    assert metrics["identity kept"] > metrics["Kalman with colour: identity kept"]
    assert metrics["what-if: ratio"] <= 0.5
    assert metrics["what-was: short clip"] >= 0.85
    assert metrics["what-was: still"] > metrics["what-was: chance"]


def test_adaptive_tracker_keeps_its_accuracy_with_a_quarter_of_the_pixels(room):
    adaptive_result, full_result = (
        adaptive.tracked(room, search_radius) for search_radius in (ADAPTIVE_SEARCH_RADIUS, None)
    )
    assert adaptive_result["pixels"] <= 0.25
    assert adaptive_result["tracking error"] <= 1.05 * full_result["tracking error"]


def test_adaptive_scorer_keeps_its_auroc_with_a_quarter_of_the_pixels(tmp_path):
    room = adaptive.toy(12, tmp_path, track=False)
    full_result, adaptive_result = (
        adaptive.fitted(room.project, 2, policy_parameters) for policy_parameters in (None, {})
    )
    metrics = adaptive.quality(room, adaptive_result)
    assert metrics["pixels"] <= 0.25
    assert metrics["AUROC"] >= adaptive.quality(room, full_result)["AUROC"] - 1
    assert metrics["where sure"] >= 0.9
