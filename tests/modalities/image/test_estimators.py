"""The image encoders, patch detectors and synthetic defects."""

import numpy as np
import pytest
import torch

import oddmill
from oddmill.errors import DataError
from oddmill.inference.blob import Blob, make_blob_batch
from oddmill.inference.onnx_session import OnnxSession
from oddmill.inference.schema import ImageOptions, Schema
from oddmill.modalities.image.estimators.patch_mahalanobis import PatchMahalanobis
from oddmill.modalities.image.estimators.patch_memory import PatchMemory
from oddmill.modalities.image.inputs import ImageInputBuilder
from oddmill.modalities.image.synthetic_anomalies import make_synthetic_anomalies
from oddmill.training.methods import make_method
from oddmill.training.onnx_export import export_to_onnx
from support import raises_code
from support.images import HOLE_POSITION, encode_image_bytes, make_plate_image, write_plate_images

NO_BACKBONE_CONFIG = {"images": {"backbone": "none"}}


def make_gradient_images(count, channels, seed=0):
    """Return vertical gradients, each with a random slope and random channel offsets."""
    rng = np.random.default_rng(seed)
    slope = np.linspace(1, -1, 32)[:, None] * rng.uniform(20, 60, (count, 1, 1, 1))
    offsets = rng.uniform(80, 170, (count, channels, 1, 1))
    return np.uint8(offsets + slope + rng.normal(0, 3, (count, channels, 32, 32)))


@pytest.mark.parametrize("name", ["rotation", "infonce", "autoencoder", "occl"])
def test_encoder_trains_exports_and_restores_with_five_channels(name):
    x = make_gradient_images(80, 5)
    y = np.arange(80) < 6
    x[y, 4, 8:24, 8:24] = 255
    encoder = make_method("encoders", name, 0, {"steps": 36}, "images").fit(x, y)
    assert min(encoder.history_.held_out[1:]) < 0.9 * encoder.history_.held_out[0]
    embeddings = encoder.transform(x)
    assert embeddings.shape == (80, encoder.size)
    graph = OnnxSession(export_to_onnx(encoder.module_, "e", x=torch.from_numpy(x[:2])))
    np.testing.assert_allclose(graph(x[:1]), embeddings[:1], atol=1e-3)
    restored = make_method("encoders", name, 1, {}, "images").load_weights(encoder.get_weights())
    np.testing.assert_array_equal(restored.transform(x), embeddings)
    if name == "occl":
        distances = np.linalg.norm(embeddings - embeddings[~y].mean(0), axis=1)
        assert distances[y].min() > distances[~y].max()


@pytest.mark.parametrize("detector_class", [PatchMemory, PatchMahalanobis])
def test_patch_detector_finds_a_defect_in_its_training_set(detector_class):
    x = np.random.default_rng(0).normal(size=(60, 8, 10, 10)).astype(np.float32)
    x[0, :, 2:4, 6:9] += 4
    detector = detector_class().fit(x)
    assert detector.anomaly_score(x).argmax() == 0
    heat_map = detector.module_(torch.from_numpy(x[:1]))["map"][0]
    assert heat_map[2:4, 6:9].min() > heat_map[5:].max()
    individual_scores = [detector.anomaly_score(x[[row]])[0] for row in range(5)]
    np.testing.assert_allclose(individual_scores, detector.anomaly_score(x)[:5], atol=1e-3)


def test_synthetic_defects_are_local_and_stable_when_images_are_added():
    schema = Schema(features={"sha256": "category"}, modality="images")
    source = make_blob_batch(
        [Blob.from_bytes(str(n), encode_image_bytes(make_plate_image(n))) for n in range(21)],
        schema,
    )
    anomalies = make_synthetic_anomalies(source, 5, 0, for_gate=True)
    builder = ImageInputBuilder(ImageOptions(), None)
    changed = builder(anomalies.feature_batch, "x") != builder(
        source.take(anomalies.source_indices), "x"
    )
    assert (changed.mean(axis=(1, 2, 3)) > 0).all()
    assert (changed.mean(axis=(1, 2, 3)) < 0.25).all()
    subset_anomalies = make_synthetic_anomalies(source.take(slice(20)), 5, 0)
    assert set(anomalies.families) - set(subset_anomalies.families) == {"dent"}
    digests = anomalies.feature_batch.non_numeric_columns["sha256"]
    assert (
        np.isin(subset_anomalies.feature_batch.non_numeric_columns["sha256"], digests).sum() >= 16
    )


def test_occlusion_map_locates_a_defect_for_a_whole_image_detector(tmp_path):
    training = {"candidates": ["pixels+knn"]}
    with pytest.warns(UserWarning, match=r"images\.backbone"):
        scorer = oddmill.fit(
            write_plate_images(tmp_path, range(30)), training=training, **NO_BACKBONE_CONFIG
        )
    image = make_plate_image(99, hole=True)
    heat_map = scorer.heat_map(image)
    assert heat_map.shape == image.size[::-1]
    peak = np.divide(np.unravel_index(heat_map.argmax(), heat_map.shape), heat_map.shape)[::-1]
    np.testing.assert_allclose(peak, HOLE_POSITION, atol=0.13)


def test_fit_rejects_too_few_images(tmp_path):
    with raises_code("too_few_rows", "20 images", "got 1", error_class=DataError):
        oddmill.fit(write_plate_images(tmp_path, [0]), **NO_BACKBONE_CONFIG)
