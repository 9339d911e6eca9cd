"""Exports trained modules as ONNX graphs."""

import io
import warnings

import torch
from torch import Tensor, nn


def export_to_onnx(
    module: nn.Module, output: str | list[str], fixed: bool = False, **example_inputs: Tensor
) -> bytes:
    """Trace `module`, and return the serialised graph.

    Args:
        module: The module to export.
        output: The name of its output, or one name per output.
        fixed: Whether the first axis, the row count, is fixed in the inputs and outputs.
        **example_inputs: A tensor for each input, by name, in the order of the module's arguments.
    """
    buffer = io.BytesIO()
    output_names = [output] if isinstance(output, str) else output
    # The tracing exporter is deprecated, so pyproject.toml bounds torch. docs/development.md
    # says why its successor is not used.
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "You are using the legacy TorchScript-based ONNX export")
        warnings.filterwarnings("ignore", module=r"torch\.onnx\.")
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        torch.onnx.export(
            module,
            tuple(example_inputs.values()),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=20 if fixed else 17,
            input_names=list(example_inputs),
            output_names=output_names,
            dynamic_axes={}
            if fixed
            else {name: {0: "rows"} for name in [*example_inputs, *output_names]},
            autograd_inlining=False,
        )
    return buffer.getvalue()
