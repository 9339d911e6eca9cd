"""Time torch's two ONNX exporters on the graphs of a default table scorer.

    python benchmarks/onnx_export.py

The dynamo exporter needs `onnxscript`, which oddmill does not install. Each exporter runs in a new
process, so its time includes the imports that a training run would pay for.
"""

import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest.mock import patch

import oddmill
from oddmill.demo.aurora import simulate_clip_features


def time_exporter(use_dynamo: bool) -> tuple[float, float]:
    """Return the seconds of one `fit` without its exports, and the seconds of the exports."""
    import torch

    export = torch.onnx.export
    durations = []

    def export_with_timer(module: Any, inputs: tuple, file: Any, **options: Any) -> None:
        start = time.perf_counter()
        if use_dynamo:
            rows = {0: torch.export.Dim.DYNAMIC}
            export(module, inputs, dynamic_shapes=[rows] * len(inputs), verbose=False)
        else:
            export(module, inputs, file, **options)
        durations.append(time.perf_counter() - start)
        if use_dynamo:
            # The rest of `fit` needs the graph with oddmill's input and output names.
            export(module, inputs, file, **options)

    frame = simulate_clip_features(7_200, 0, 1, 0)
    start = time.perf_counter()
    with patch("torch.onnx.export", export_with_timer):
        oddmill.fit(frame, id="clip")
    return time.perf_counter() - start - sum(durations), sum(durations)


if __name__ == "__main__":
    for name, use_dynamo in (("tracing", False), ("dynamo", True)):
        with ProcessPoolExecutor(1) as pool:
            fit_seconds, export_seconds = pool.submit(time_exporter, use_dynamo).result()
        print(f"{name}: export {export_seconds:.2f} s, rest of fit {fit_seconds:.2f} s")
