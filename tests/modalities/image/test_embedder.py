"""Execution of the backbone graph on the CPU and on other providers."""

import re

import numpy as np
import onnx
import pytest

from oddmill.inference.blob import Blob
from oddmill.inference.schema import ImageOptions
from oddmill.modalities.image import embedder
from oddmill.modalities.image.backbone import inspect_backbone
from oddmill.modalities.image.backbone_export import export_backbone
from oddmill.modalities.image.embedder import Embedder, convert_to_float_operators
from oddmill.modalities.image.inputs import ImageInputBuilder
from support.images import make_plate_image


@pytest.fixture(scope="module")
def graph(backbone):
    return export_backbone(inspect_backbone("tiny", None, backbone), 112)


def test_gpu_graph_has_no_integer_operators_and_the_same_features(graph):
    def get_operators(content):
        return {(node.domain, node.op_type) for node in onnx.load_from_string(content).graph.node}

    integer_operators = {("", "DynamicQuantizeLinear"), ("", "MatMulInteger")}
    assert integer_operators <= get_operators(graph)
    assert not integer_operators & get_operators(convert_to_float_operators(graph))
    cpu_embedder = Embedder(graph, 112, None)
    float_embedder = Embedder(graph, 112, "CPUExecutionProvider")
    assert float_embedder.is_accelerated
    assert not cpu_embedder.is_accelerated
    for pixels in (
        np.asarray(make_plate_image(0, True).resize((112, 112))),
        np.zeros((112, 112, 3), "u1"),
    ):
        expected = cpu_embedder(pixels)
        assert np.abs(float_embedder(pixels).astype(int) - expected).mean() < 0.1 < expected.std()


def test_embedder_falls_back_if_the_provider_is_missing_or_inaccurate(graph, monkeypatch):
    with pytest.warns(UserWarning) as records:
        assert not Embedder(graph, 112, "MIGraphXExecutionProvider").is_accelerated
        monkeypatch.setattr(
            embedder, "_FLOAT_OPERATORS", embedder._FLOAT_OPERATORS.replace("Round", "Neg")
        )
        assert not Embedder(graph, 112, "CPUExecutionProvider").is_accelerated
    assert "MIGraphXExecutionProvider" in str(records[-2].message)
    assert re.search(r"CPUExecutionProvider.* \d+\.\d steps", str(records[-1].message))


def test_gpu_features_are_cached_separately(graph, tmp_path, monkeypatch):
    make_plate_image(0).save(tmp_path / "0.png")
    blob = Blob.from_path("0", tmp_path / "0.png", cache=tmp_path / "cache")
    ImageInputBuilder(ImageOptions(size=112), graph).build_input(blob, "patches")
    monkeypatch.setattr(embedder, "GPU_PROVIDER", "CPUExecutionProvider")
    monkeypatch.setattr(embedder, "_load_embedder", embedder._load_embedder.__wrapped__)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    ImageInputBuilder(ImageOptions(size=112), graph).build_input(blob, "patches")
    assert len(list(blob.cache.glob("*/*.npy"))) == 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not embedder.get_embedder(graph, 112).is_accelerated
