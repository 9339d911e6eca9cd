"""A pretrained model whose features a modality's encoders read."""

from collections.abc import Callable
from dataclasses import dataclass

from oddmill.inference.manifest import BackboneMetadata


@dataclass(frozen=True)
class PretrainedBackbone:
    """`export_onnx` returns its graph. It is a callable because loading the model is slow."""

    metadata: BackboneMetadata
    export_onnx: Callable[[], bytes]
