"""Builds the input tensors of images, for both training and scoring."""

from functools import cached_property

import numpy as np
import PIL

from oddmill.inference.blob import Blob
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import ImageOptions
from oddmill.io.files import hash_bytes, hash_json
from oddmill.io.source_digest import get_cache_version
from oddmill.modalities.image.decoding import decode_image
from oddmill.modalities.image.embedder import Embedder, get_embedder, has_gpu_provider

ENCODER_INPUT_SIZE = 128


class ImageInputBuilder:
    """Builds two inputs, and stores them in each blob's cache.

    `x` is the pixels: (n, channels, ENCODER_INPUT_SIZE, ENCODER_INPUT_SIZE) in uint8. `patches` is
    the output of the `backbone` graph: (n, features, rows, columns) in int8.
    """

    def __init__(self, options: ImageOptions, backbone: bytes | None) -> None:
        self._options = options
        self._backbone = backbone
        decoder_version = get_cache_version("oddmill.modalities.image.decoding")
        self._pixels_key = hash_json([options.model_dump(), decoder_version, PIL.__version__])[:12]

    def __call__(self, values: FeatureBatch, name: str) -> np.ndarray:
        return np.stack([self.build_input(blob, name) for blob in values.source_refs])

    def build_input(self, blob: Blob, name: str) -> np.ndarray:
        """Return the input `name` for one `blob`, without the batch axis."""
        if name == "x":
            return blob.get_or_compute(
                self._pixels_key,
                lambda: self._decode_pixels(blob, ENCODER_INPUT_SIZE).transpose(2, 0, 1),
            )
        return blob.get_or_compute(
            self._patches_key, lambda: self._embedder(self._decode_pixels(blob, self._options.size))
        )

    @cached_property
    def _patches_key(self) -> str:
        """A GPU rounds differently, so a run on the CPU must never read its cached features."""
        suffix = "-gpu" if has_gpu_provider() and self._embedder.is_accelerated else ""
        return f"{self._pixels_key}-{hash_bytes(self._backbone or b'')[:12]}{suffix}"

    @cached_property
    def _embedder(self) -> Embedder:
        assert self._backbone is not None
        return get_embedder(self._backbone, self._options.size)

    def _decode_pixels(self, blob: Blob, size: int) -> np.ndarray:
        with blob.open_stream() as file:
            pixels = decode_image(file, 2 * size).to_array(self._options, (size, size))
        return blob.transform(pixels) if blob.transform else pixels
