"""Exports a pretrained vision model as a quantised ONNX graph from pixels to patch features."""

import inspect
import logging
import math
import re
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import onnxruntime
import platformdirs
import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.errors import SettingsError
from oddmill.inference.onnx_session import make_session_options
from oddmill.io.disk_cache import DiskCache
from oddmill.io.files import hash_bytes, hash_file, hash_json, read_json
from oddmill.modalities.image.backbone import BackboneFiles
from oddmill.training.onnx_export import export_to_onnx

_IMAGENET_NORMALIZATION = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_QUANTIZATION_STEPS_PER_STD = 12
_UNUSED_WEIGHT_PATTERN = re.compile(r"^(pooler|layernorm)\.|mask_token|num_batches_tracked")


def export_backbone(files: BackboneFiles, size: int) -> bytes:
    """Return the ONNX graph of the model in `files`, for images of `size` by `size` pixels.

    The graph is cached per user, because loading the model often takes longer than training.

    Raises:
        SettingsError: The model cannot be loaded, or cannot be exported at `size`.
    """
    # The GPU build of onnxruntime has a different distribution name.
    versions = [*map(metadata.version, ("torch", "transformers", "onnx")), onnxruntime.__version__]
    key = hash_json([files.metadata.sha256, size, versions, hash_file(Path(__file__))])[:16]
    directory = platformdirs.user_cache_path("oddmill") / "backbones"
    cache = DiskCache(directory, _read_cached_graph, _write_cached_graph)
    return cache.get_or_compute(f"{key}.graph", lambda: _build_graph(files, size))


def _write_cached_graph(path: Path, graph: bytes) -> None:
    """Write a line with the SHA-256 of `graph`, followed by `graph`."""
    path.write_bytes(hash_bytes(graph).encode() + b"\n" + graph)


def _read_cached_graph(path: Path) -> bytes:
    digest, _, graph = path.read_bytes().partition(b"\n")
    if digest != hash_bytes(graph).encode():
        raise ValueError(f"{path} does not match its SHA-256")
    return graph


def _build_graph(files: BackboneFiles, size: int) -> bytes:
    try:
        pixels = torch.zeros(1, size, size, 3, dtype=torch.uint8)
        extractor = _PatchFeatureExtractor(files.directory).eval()
        return _quantize_graph(export_to_onnx(extractor, "patches", True, pixels=pixels))
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise SettingsError(
            f"images.backbone: {files.metadata.name} cannot be exported as a vision model with"
            f" images.size {size}: {reason}",
            code="invalid_backbone",
        ) from error


class _PatchFeatureExtractor(nn.Module):
    """(1, size, size, 3) in uint8 -> (1, 3f, rows, columns) in int8.

    The output has f features from the layer at 3/4 of the depth, the same for the transposed image,
    and f from the layer at 1/3 of the depth. Later layers describe the whole image, and are pruned.
    The transposed view is needed because these models detect lines better in one orientation.
    """

    def __init__(self, directory: Path) -> None:
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.model, loading_info = transformers.AutoModel.from_pretrained(
            directory,
            attn_implementation="eager",
            dtype=torch.float32,
            local_files_only=True,
            output_loading_info=True,
            trust_remote_code=False,
            use_safetensors=True,
        )
        # transformers initialises missing weights randomly, and only logs a warning.
        missing_keys = sorted(
            key for key in loading_info["missing_keys"] if not _UNUSED_WEIGHT_PATTERN.search(key)
        )
        if missing_keys:
            raise ValueError(
                f"the checkpoint lacks {len(missing_keys)} weights, such as {missing_keys[0]}"
            )
        config_path = directory / "preprocessor_config.json"
        config = _IMAGENET_NORMALIZATION | (read_json(config_path) if config_path.exists() else {})
        if config.get("do_normalize") is False:
            config = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        self.mean = 255 * torch.tensor(config["image_mean"])[:, None, None]
        self.std = 255 * torch.tensor(config["image_std"])[:, None, None]
        self.options: dict[str, Any] = {}
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            self.options["interpolate_pos_encoding"] = True

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        views = torch.cat([x, x.transpose(2, 3)])
        states = self.model(views, output_hidden_states=True, **self.options).hidden_states
        depth = len(states) - 1
        deep = _make_feature_map(states[round(0.75 * depth)])
        shallow = _make_feature_map(states[max(round(depth / 3), 2)])
        feature_count = int(shallow.shape[1])
        side = int(deep.shape[2])
        # In a CNN, the deeper layer has more channels and a lower resolution.
        deep = deep.reshape(2, feature_count, -1, side, side).mean(2)
        shallow = functional.avg_pool2d(shallow[:1], int(shallow.shape[2]) // side)
        maps = torch.cat([deep[:1], deep[1:].transpose(2, 3), shallow]).permute(0, 2, 3, 1)
        maps = functional.layer_norm(maps, (feature_count,)).permute(0, 3, 1, 2)
        maps = maps * _QUANTIZATION_STEPS_PER_STD
        return maps.round().clamp(-127, 127).reshape(1, -1, side, side).to(torch.int8)


def _make_feature_map(state: Tensor) -> Tensor:
    """Return (n, features, rows, columns) from a CNN's map, or from tokens with patches last."""
    if state.ndim == 4:
        return functional.avg_pool2d(state, 3, 1, 1, count_include_pad=False)
    side = math.isqrt(int(state.shape[1]))
    return state[:, -side * side :].transpose(1, 2).reshape(2, -1, side, side)


def _quantize_graph(graph: bytes) -> bytes:
    """Quantise to 7-bit weights. With 8 bits, CPUs without VNNI overflow and give other scores."""
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as directory:
        folded_path = Path(directory, "folded.onnx")
        quantized_path = Path(directory, "quantized.onnx")
        options = make_session_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(folded_path)
        onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        # The quantiser recommends this constant folding on the root logger. Without a handler,
        # that call would also configure the root logger.
        null_handler = logging.NullHandler()
        logging.root.addHandler(null_handler)
        try:
            quantize_dynamic(
                folded_path,
                quantized_path,
                ["MatMul"],
                per_channel=True,
                reduce_range=True,
                extra_options={"DefaultTensorType": 1},
            )
        finally:
            logging.root.removeHandler(null_handler)
        return quantized_path.read_bytes()
