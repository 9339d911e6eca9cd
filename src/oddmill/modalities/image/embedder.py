"""Runs the backbone graph, on a GPU if ONNX Runtime has one whose output matches the CPU's."""

import io
import os
import threading
import warnings
from contextlib import redirect_stdout, suppress
from functools import lru_cache

import numpy as np
import onnxruntime

from oddmill.inference.onnx_session import OnnxSession

GPU_PROVIDER = "CUDAExecutionProvider"

# In quantisation steps, of which 12 are one standard deviation. With DINOv2, floating-point
# rounding differences grow to about 1 step, and different images differ by 6.
_MAX_MEAN_DIFFERENCE = 2.0

# The CUDA provider has no kernel for these two operators as the quantiser uses them, so every layer
# would fall back to the CPU. These functions do the same integer arithmetic in floats.
_FLOAT_OPERATORS = """
<ir_version: 9, opset_import: ["": 20, "floats": 1]>
unused () => () {}

<domain: "floats", opset_import: ["": 20]>
DynamicQuantizeLinear (x) => (steps, scale, zero) {
    origin = Constant <value_float = 0.0> ()
    max_step = Constant <value_float = 255.0> ()
    min_scale = Constant <value_float = 1e-30> ()
    smallest = ReduceMin <keepdims = 0> (x)
    largest = ReduceMax <keepdims = 0> (x)
    low = Min (smallest, origin)
    high = Max (largest, origin)
    span = Sub (high, low)
    step_size = Div (span, max_step)
    scale = Max (step_size, min_scale)
    lowest = Div (low, scale)
    offset = Round (lowest)
    zero = Neg (offset)
    exact = Div (x, scale)
    rounded = Round (exact)
    shifted = Add (rounded, zero)
    steps = Clip (shifted, origin, max_step)
}

<domain: "floats", opset_import: ["": 20]>
MatMulInteger (steps, weights, zero, weights_zero) => (product) {
    left = Sub (steps, zero)
    stored = Cast <to = 1> (weights)
    stored_zero = Cast <to = 1> (weights_zero)
    right = Sub (stored, stored_zero)
    product = MatMul (left, right)
}
"""
_embedder_lock = threading.Lock()


def convert_to_float_operators(backbone: bytes) -> bytes:
    """Return `backbone` with GPU-compatible operators, and the same weights and rounding."""
    import onnx

    model = onnx.load_from_string(backbone)
    library = onnx.parser.parse_model(_FLOAT_OPERATORS)
    for node in model.graph.node:
        if any(node.op_type == function.name for function in library.functions):
            node.domain = "floats"
    model.functions.extend(library.functions)
    model.opset_import.append(library.opset_import[1])
    del model.graph.value_info[:]
    return model.SerializeToString()


class Embedder:
    """Maps (size, size, 3) pixels to patch features, on `provider` if it works, or else the CPU.

    Each call takes one image, because dynamic quantisation computes its scale over the whole batch.
    """

    def __init__(self, backbone: bytes, size: int, provider: str | None) -> None:
        self._cpu_session = OnnxSession(backbone)
        self._gpu_session: OnnxSession | None = None
        if provider is None:
            return
        sample = np.random.default_rng(0).integers(0, 256, (1, size, size, 3), np.uint8)
        try:
            session = OnnxSession(convert_to_float_operators(backbone), provider)
            difference = np.abs(session(sample).astype(float) - self._cpu_session(sample)).mean()
            if difference > _MAX_MEAN_DIFFERENCE:
                raise RuntimeError(f"its features differ from the CPU's by {difference:.1f} steps")
            self._gpu_session = session
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            warnings.warn(f"Using the CPU, because {provider} failed: {reason}", stacklevel=2)

    @property
    def is_accelerated(self) -> bool:
        """Whether `provider` is in use."""
        return self._gpu_session is not None

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if self._gpu_session:
            # GPU memory can run out at any time, because other processes share it.
            with suppress(Exception):
                return self._gpu_session(pixels[None])[0]
        return self._cpu_session(pixels[None])[0]


def has_gpu_provider() -> bool:
    """Return whether CUDA may be usable. `onnxruntime-gpu` has the provider even without a GPU."""
    is_disabled = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_disabled and GPU_PROVIDER in onnxruntime.get_available_providers()


def get_embedder(backbone: bytes, size: int) -> Embedder:
    """Return a cached embedder, so that threads, folds and versions share the weights."""
    with _embedder_lock:
        return _load_embedder(backbone, size)


@lru_cache(maxsize=2)
def _load_embedder(backbone: bytes, size: int) -> Embedder:
    if not has_gpu_provider():
        return Embedder(backbone, size, None)
    # This loads the CUDA libraries from pip. It prints to stdout, which would corrupt JSON output.
    with redirect_stdout(io.StringIO()):
        onnxruntime.preload_dlls()
    return Embedder(backbone, size, GPU_PROVIDER)
