import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional

from oddmill.demo.aurora_scene import Scene, make_incident_scene, make_normal_scene, render_scene
from oddmill.detectors.knn import NearestNeighbours
from oddmill.encoders.estimator import run_in_chunks
from oddmill.errors import TrainingError
from oddmill.modalities.video.contamination import detect_video_contamination
from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.decoding.windows import WINDOW_SHAPE, read_windows
from oddmill.modalities.video.estimators.base import CELL_SIZE, compute_thumbnails
from oddmill.modalities.video.estimators.cell_memory import CellMemory
from oddmill.modalities.video.estimators.next_frame import NextFrame
from oddmill.modalities.video.estimators.prediction_error import FramePredictionError
from oddmill.modalities.video.estimators.scene_memory import SceneMemory
from oddmill.modalities.video.estimators.thumbnail import Thumbnail
from oddmill.modalities.video.synthetic_anomalies import make_synthetic_windows
from oddmill.modality import get_modality
from oddmill.training.model_search import single_threaded_training
from oddmill.training.onnx_export import export_to_onnx
from support import raises_code


class FittedEstimators:
    """Twelve normal clips, and every video estimator fitted to them."""

    def __init__(self, directory):
        self.path = directory / "scene.mp4"
        clips = [
            self.render_windows(make_normal_scene(seed), interval=0.2)[0] for seed in range(12)
        ]
        self.training_windows = np.concatenate(clips)
        self.keys = np.repeat(range(12), len(clips[0]))
        self.normal_windows = np.concatenate(
            [self.render_windows(make_normal_scene(seed))[0] for seed in range(50, 55)]
        )
        x = self.training_windows[
            ~detect_video_contamination(
                self.training_windows, self.keys, np.ones(len(self.training_windows), bool), 0
            )
        ]
        self.encoder = NextFrame(steps=400).fit(x)
        self.thumbnail = Thumbnail().fit(x)
        self.detectors = {
            "scene-memory": SceneMemory().fit(x),
            "cell-memory": CellMemory().fit(x),
            "surprise": FramePredictionError().fit(x, encoder=self.encoder),
            "knn": NearestNeighbours().fit(self.thumbnail.transform(x)),
        }

    def render_windows(self, scene, interval=None, **options):
        is_anomaly = render_scene(scene, self.path, **options)
        blocks = list(read_windows(Clip(self.path), interval))
        frame_numbers, _, windows = map(np.concatenate, zip(*blocks, strict=True))
        return windows, is_anomaly[frame_numbers]

    def score_default_ensemble(self, x):
        total = 0
        for member, weight in (
            get_modality("video").get_default_candidates(0, False).default_members
        ):
            detector = self.detectors[member.detector]
            module = nn.Identity()
            if member.encoder == "thumbnail":
                module = self.thumbnail.module_
            scores = run_module(nn.Sequential(module, detector.within_range_), x)
            if member.min_quantile:
                scores = (
                    scores - np.quantile(detector.training_scores_, member.min_quantile)
                ).clip(0)
            total += weight * scores
        return total


def run_module(module, x):
    return run_in_chunks(module, torch.from_numpy(x)).numpy()


def compute_auroc(normal, anomalous):
    return roc_auc_score([0] * len(normal) + [1] * len(anomalous), np.r_[normal, anomalous])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    with single_threaded_training():
        yield FittedEstimators(tmp_path_factory.mktemp("yard"))


@pytest.mark.parametrize("options", [{}, {"size": (256, 144), "frame_rate": 15}])
def test_default_ensemble_flags_the_intruder_and_no_earlier_frame(fitted, options):
    windows, is_anomaly = fitted.render_windows(make_incident_scene(77), **options)
    alarms = fitted.score_default_ensemble(windows) > np.quantile(
        fitted.score_default_ensemble(fitted.normal_windows), 0.99
    )
    assert alarms[is_anomaly].mean() > 0.85
    assert not alarms[: is_anomaly.argmax() - 2].any()


@pytest.mark.parametrize("kind", ["runner", "wrong-way", "left-bag"])
def test_default_ensemble_ranks_incidents_above_normal_frames(fitted, kind):
    windows, is_anomaly = fitted.render_windows(make_incident_scene(78, kind))
    assert (
        compute_auroc(
            fitted.score_default_ensemble(fitted.normal_windows),
            fitted.score_default_ensemble(windows[is_anomaly]),
        )
        > 0.92
    )


def test_illumination_change_raises_no_alarm(fitted):
    windows, _ = fitted.render_windows(Scene(4, (), ((1, 1.1), (2, 0.65))))
    assert fitted.score_default_ensemble(windows).max() < np.quantile(
        fitted.score_default_ensemble(fitted.normal_windows), 0.99
    )


@pytest.mark.parametrize("name", ["scene-memory", "cell-memory"])
def test_anomaly_map_peaks_at_the_intruder(fitted, name):
    scene = make_incident_scene(77)
    heat = run_module(fitted.detectors[name].map_, fitted.render_windows(scene)[0][60:61])[0]
    peak = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) / heat.shape
    x, feet = scene.actors[0].compute_positions(np.array([6.0]))[0]
    assert peak == pytest.approx([feet - 0.1, x], abs=0.15)


def test_encoder_learns_the_warp_and_is_uncertain_in_moving_cells(fitted):
    losses = fitted.encoder.history_.held_out
    assert losses[-1] < losses[0] / 2
    windows = torch.from_numpy(fitted.normal_windows)
    changes = functional.avg_pool2d(compute_thumbnails(windows).diff(dim=1).abs(), CELL_SIZE)
    is_moving = changes[:, 1].flatten() > 0.08
    copy_error = changes[:, 2].flatten()
    assert (
        fitted.encoder.predictor_.predict_frame(windows).error[is_moving].mean()
        < 0.7 * copy_error[is_moving].mean()
    )
    entropy = run_module(fitted.encoder.uncertainty_, fitted.normal_windows).ravel()
    assert compute_auroc(entropy[~is_moving], entropy[is_moving]) > 0.85


def test_newest_frame_affects_prediction_error_but_not_uncertainty(fitted):
    windows = fitted.normal_windows[:20]
    altered = windows.copy()
    altered[:, -1, :8, :8] = 255
    uncertainty = fitted.encoder.uncertainty_
    surprise = fitted.encoder.surprise_
    assert (run_module(uncertainty, altered) == run_module(uncertainty, windows)).all()
    assert (run_module(surprise, altered) - run_module(surprise, windows))[:, 0, 0].min() > 10


def test_exported_modules_match_torch_at_any_batch_size(fitted):
    encoder = fitted.encoder
    x = fitted.normal_windows[::15].copy()
    modules = [encoder.module_, encoder.surprise_, encoder.uncertainty_, fitted.thumbnail.module_]
    for name in ("scene-memory", "cell-memory", "surprise"):
        modules += [fitted.detectors[name].module_, fitted.detectors[name].map_]
    for module in modules:
        graph = onnxruntime.InferenceSession(export_to_onnx(module, "y", x=torch.from_numpy(x[:3])))
        expected = run_module(module, x)
        assert graph.run(None, {"x": x})[0] == pytest.approx(expected, abs=0.02)
        assert graph.run(None, {"x": x[7:8]})[0] == pytest.approx(expected[7:8], abs=0.02)


def test_loaded_weights_reproduce_the_encoder(fitted):
    restored = NextFrame().load_weights(fitted.encoder.get_weights())
    x = fitted.normal_windows[:9]
    assert (restored.transform(x) == fitted.encoder.transform(x)).all()
    assert (run_module(restored.surprise_, x) == run_module(fitted.encoder.surprise_, x)).all()


@pytest.mark.parametrize(
    "make_estimator", [lambda: NextFrame(steps=3), SceneMemory, CellMemory, Thumbnail]
)
def test_estimator_is_deterministic_and_rejects_invalid_input(fitted, tmp_path, make_estimator):
    np.save(tmp_path / "x.npy", fitted.training_windows[:300])
    first = make_estimator().fit(fitted.training_windows[:300])
    second = make_estimator().fit(np.load(tmp_path / "x.npy", "r"))
    assert (
        run_module(first.module_, fitted.normal_windows[:9])
        == run_module(second.module_, fitted.normal_windows[:9])
    ).all()
    with raises_code("too_few_rows", 16, 10, error_class=TrainingError):
        make_estimator().fit(fitted.training_windows[:20], np.arange(20) % 2)
    with raises_code("invalid_shape", "uint8", error_class=TrainingError):
        make_estimator().fit(np.zeros((20, 3)))


@pytest.mark.parametrize("make_estimator", [SceneMemory, CellMemory])
def test_detector_fitted_on_black_frames_scores_other_frames_high(fitted, make_estimator):
    black_windows = np.zeros((20, *WINDOW_SHAPE), np.uint8)
    detector = make_estimator().fit(black_windows)
    assert detector.anomaly_score(black_windows) == pytest.approx(0, abs=1e-3)
    assert detector.anomaly_score(fitted.normal_windows[:5]).min() > 3


def test_intruder_in_training_clips_is_detected_as_contamination(fitted):
    windows, is_anomaly = fitted.render_windows(make_incident_scene(77), interval=0.2)
    x = np.concatenate([fitted.training_windows, windows])
    keys = np.r_[fitted.keys, [12] * len(windows)]
    is_unlabeled = keys > 0
    contamination_mask = detect_video_contamination(x, keys, is_unlabeled, 0)
    assert contamination_mask[keys == 12][is_anomaly].mean() > 0.8
    assert not contamination_mask[~is_unlabeled].any()


def test_synthetic_anomalies_differ_from_parents_and_gate_has_an_extra_family(fitted):
    synthetic = make_synthetic_windows(fitted.normal_windows, 30, 0)
    assert (synthetic.windows == make_synthetic_windows(fitted.normal_windows, 30, 0).windows).all()
    gate_synthetic = make_synthetic_windows(fitted.normal_windows, 30, 0, for_gate=True)
    assert set(gate_synthetic.families) - set(synthetic.families) == {"misplaced"}
    assert (
        (gate_synthetic.windows != fitted.normal_windows[gate_synthetic.parents])
        .any((1, 2, 3))
        .all()
    )
    scores = fitted.score_default_ensemble(gate_synthetic.windows)
    parent_scores = fitted.score_default_ensemble(fitted.normal_windows[gate_synthetic.parents])
    for family in set(gate_synthetic.families):
        assert (scores > parent_scores)[gate_synthetic.families == family].mean() > 0.8
    assert not len(make_synthetic_windows(fitted.normal_windows[:0], 30, 0).windows)
