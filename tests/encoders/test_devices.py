"""The GPU path of the training loop, with torch's `meta` device as a substitute for CUDA."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import oddmill
from oddmill.encoders import training
from oddmill.encoders.devices import select_device
from oddmill.encoders.infonce import InfoNCE
from oddmill.modalities.video.decoding.windows import WINDOW_SHAPE
from oddmill.training.methods import get_built_in_methods, make_method
from oddmill.training.model_search import single_threaded_training
from support import make_clip_table

aten = torch.ops.aten
rng = np.random.default_rng(0)
INPUTS = {
    "table": rng.normal(size=(40, 5)).astype(np.float32),
    "images": rng.integers(0, 255, (12, 3, 32, 32), np.uint8),
    "sequence": np.dstack([rng.normal(size=(40, 6, 2)), np.ones((40, 6))]).astype(np.float32),
    "video": rng.integers(0, 255, (20, *WINDOW_SHAPE), np.uint8),
}
NETWORKS = [
    pytest.param(modality, family, name, id=f"{modality}-{name}")
    for modality in INPUTS
    for family in ("encoders", "detectors")
    for name, target in get_built_in_methods(family, modality).items()
    if (modality == "table" or target != get_built_in_methods(family, "table").get(name))
    and "steps" in make_method(family, name, 0, {}, modality).get_params()
]


class MixedDeviceRecorder(TorchDispatchMode):
    """Records the operators that mix devices, which `meta` accepts but CUDA rejects.

    CUDA accepts a CPU tensor only as a scalar, an index or the source of a copy.
    """

    def __init__(self):
        super().__init__()
        self.mixed_operators = set()
        self.update_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        operands = (
            args[:1] if operator in (aten.index.Tensor, aten.copy_.default) else (args, kwargs)
        )
        tensors = [
            leaf
            for leaf in tree_leaves(operands)
            if torch.is_tensor(leaf) and (leaf.ndim or leaf.is_meta)
        ]
        if len({tensor.device for tensor in tensors}) > 1:
            self.mixed_operators.add(str(operator))
        if tensors and tensors[0].is_meta:
            self.update_count += operator is aten._fused_adam_.default
            if operator is aten._local_scalar_dense.default:
                return 1.0
        return operator(*args, **(kwargs or {}))


def fit_on_meta(method, x, y, monkeypatch):
    """Fit on `meta`. It stores no values, so the copy back fails and training restarts on CPU."""
    monkeypatch.setattr(training, "select_device", lambda *_: torch.device("meta"))
    with pytest.warns(UserWarning, match="GPU"), MixedDeviceRecorder() as recorder:
        method.fit(x, y)
    return recorder


@pytest.mark.parametrize(("modality", "family", "name"), NETWORKS)
def test_network_uses_one_device_and_cpu_fallback_matches_cpu_training(
    modality, family, name, monkeypatch
):
    x = INPUTS[modality]
    method = make_method(family, name, 0, {"steps": 1}, modality)
    method.set_params(**{"permutations": 1} if name == "icl" else {})
    y = np.arange(len(x)) < 2
    with single_threaded_training():
        expected_weights = clone(method).fit(x, y).get_weights()
        recorder = fit_on_meta(method, x, y, monkeypatch)
    assert (recorder.mixed_operators, recorder.update_count) == (set(), 1)
    np.testing.assert_equal(method.get_weights(), expected_weights)


def test_recorder_detects_a_cpu_tensor(monkeypatch):
    class CpuTensorEncoder(InfoNCE):
        def network(self, width, anomalies):
            network = super().network(width, anomalies)
            cpu_matrix = torch.eye(width)
            network.register_forward_pre_hook(lambda _, inputs: inputs[0] @ cpu_matrix)
            return network

    assert fit_on_meta(
        CpuTensorEncoder(steps=1), INPUTS["table"], None, monkeypatch
    ).mixed_operators


def test_gpu_is_selected_only_for_large_workloads(monkeypatch):
    small = training.mlp(30, 128, 32)
    large = training.mlp(30, 1_024, 1_024)
    rows = torch.empty(128, 30)
    images = torch.empty(8, 3, 128, 128)
    workloads = [(small, rows), (small, images), (large, rows)]
    for is_available, expected in {False: ["cpu"] * 3, True: ["cpu", "cuda", "cuda"]}.items():
        monkeypatch.setattr(torch.cuda, "is_available", lambda value=is_available: value)
        assert [select_device(*workload).type for workload in workloads] == expected


def test_concurrent_training_matches_serial_training():
    def fit_and_get_digest(seed):
        settings = {"candidates": ["infonce+knn"], "methods": {"infonce": {"steps": 8}}}
        return oddmill.fit(make_clip_table(60), seed=seed, training=settings).digest

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fit_and_get_digest, [1, 1])) == [fit_and_get_digest(1)] * 2
