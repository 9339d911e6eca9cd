"""Measures the size, brightness and thumbnail signature of an image."""

from typing import Any

import numpy as np

from oddmill.dataset.rows import THUMBNAIL_SIGNATURE
from oddmill.inference.blob import Blob
from oddmill.inference.schema import Schema
from oddmill.modalities.image.decoding import decode_image
from oddmill.validation.contract import EXPECT_VALUE_RANGE, Expectation, make_expectation

THUMBNAIL_SIZE = 16
_INSPECTION_SIZE = 64
_MIN_SIDE_PIXELS = 16


def compute_image_metadata(blob: Blob, schema: Schema) -> dict[str, Any]:
    """Decode `blob` at low resolution, and return its columns of the manifest."""
    with blob.open_stream() as file:
        image = decode_image(file, _INSPECTION_SIZE)
        pixels = image.to_array(schema.imaging, (_INSPECTION_SIZE, _INSPECTION_SIZE))
    cell_size = _INSPECTION_SIZE // THUMBNAIL_SIZE
    thumbnail = pixels.reshape(THUMBNAIL_SIZE, cell_size, THUMBNAIL_SIZE, -1).mean(axis=(1, 3))
    return {
        "width": image.width,
        "height": image.height,
        "mode": image.mode,
        "brightness": round(float(pixels.mean()), 1),
        "contrast": round(float(pixels.std()), 1),
        THUMBNAIL_SIGNATURE: thumbnail.round().astype(np.uint8).tobytes().hex(),
    }


def build_size_expectations() -> list[Expectation]:
    """Return the expectations that quarantine icons and other tiny files."""
    return [
        make_expectation(EXPECT_VALUE_RANGE, column=side, min_value=_MIN_SIDE_PIXELS)
        for side in ("width", "height")
    ]
