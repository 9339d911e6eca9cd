"""Runs an ONNX graph on batches of rows."""

import math
from collections.abc import Sequence

import numpy as np
import onnxruntime

_CHUNK_ROWS = 256
_CHUNK_CELLS = 32_768
_CPU = "CPUExecutionProvider"
# Full float32, and no kernel selection by benchmark, which is not deterministic.
_PROVIDER_OPTIONS = {"CUDAExecutionProvider": {"use_tf32": 0, "cudnn_conv_algo_search": "DEFAULT"}}

# The environment variable has no effect if the caller imported onnxruntime first.
onnxruntime.disable_telemetry_events()


def make_session_options() -> onnxruntime.SessionOptions:
    """Return options for a single-threaded session.

    A thread pool would spin while idle, pin itself to cores and ignore a container's CPU limit.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return options


class OnnxSession:
    """Runs the serialized graph `content` on an execution `provider`, with one thread per call.

    Rows are independent, so callers parallelize over blocks of rows instead.
    """

    def __init__(self, content: bytes, provider: str = _CPU) -> None:
        # ONNX Runtime's fallback prints to standard output, and retries even a failed CPU provider.
        self._session = onnxruntime.InferenceSession(
            content,
            make_session_options(),
            [(provider, _PROVIDER_OPTIONS.get(provider, {}))],
            enable_fallback=False,
        )
        if provider not in self._session.get_providers():
            raise RuntimeError(f"ONNX Runtime could not start its {provider}")
        self.input_names = [entry.name for entry in self._session.get_inputs()]
        self.output_names = [entry.name for entry in self._session.get_outputs()]

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run the graph once on the named `inputs`, and return all outputs by name."""
        return dict(
            zip(self.output_names, self._session.run(self.output_names, inputs), strict=True)
        )

    def __call__(self, *inputs: np.ndarray, output: str | None = None) -> np.ndarray:
        """Run the graph on `inputs` in chunks of rows, and return `output` or the first output."""
        row_count = len(inputs[0])
        chunk_rows = get_chunk_row_count(inputs[0].shape)
        if row_count <= chunk_rows:
            feed = dict(zip(self.input_names, inputs, strict=True))
            return self._session.run([output or self.output_names[0]], feed)[0]
        starts = range(0, row_count, chunk_rows)
        return np.concatenate(
            [
                self(*(array[start : start + chunk_rows] for array in inputs), output=output)
                for start in starts
            ]
        )


def get_chunk_row_count(shape: Sequence[int]) -> int:
    """Return how many rows of an array of `shape` to process at once to stay in the CPU cache."""
    return max(min(_CHUNK_ROWS, _CHUNK_CELLS // math.prod(shape[1:])), 8)
