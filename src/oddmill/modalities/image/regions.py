"""Converts a low-resolution heat map to the pixel coordinates of an image or frame."""

import numpy as np
from PIL import Image

from oddmill.inference.attribution import FeatureAttribution


def resize_heat_map(heat_map: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `heat_map` bilinearly to `size`, which is (width, height)."""
    image = Image.fromarray(heat_map.astype(np.float32))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def find_top_regions(
    heat_map: np.ndarray, size: tuple[int, int], top: int, row: int = 0
) -> list[FeatureAttribution]:
    """Return the `top` highest cells of `heat_map`, as attributions for `row`.

    Each has as `seen` its [left, top, right, bottom] in an image of `size`, (width, height).
    """
    cell_size = np.divide(size, heat_map.shape[::-1])
    attributions: list[FeatureAttribution] = []
    for index in np.argsort(-heat_map, axis=None)[:top]:
        corner = np.array(np.unravel_index(index, heat_map.shape)[::-1])
        box = np.concatenate([corner * cell_size, (corner + 1) * cell_size]).round().astype(int)
        attributions.append(
            FeatureAttribution(row, "region", box.tolist(), None, float(heat_map.flat[index]))
        )
    return attributions
