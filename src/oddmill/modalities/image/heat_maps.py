"""Renders anomaly heat maps over images."""

import numpy as np
from PIL import Image

from oddmill.inference.blob import Blob
from oddmill.modalities.image.decoding import decode_image
from oddmill.modalities.image.regions import resize_heat_map
from oddmill.modalities.image.scorer import ImageScorer

_LOW_COLOR = (255, 214, 0)
_HIGH_COLOR = (230, 20, 20)
_MAX_OPACITY = 0.55


def render_overlay(
    scorer: ImageScorer, blob: Blob, heat_map: np.ndarray, max_size: int | None = None
) -> Image.Image:
    """Return the image in `blob`, blended with `heat_map`, with no side longer than `max_size`."""
    with blob.open_stream() as file:
        decoded = decode_image(file, max_size)
        size = np.array([decoded.width, decoded.height])
        scale = min((max_size or size.max()) / size.max(), 1)
        width, height = (size * scale).astype(int).clip(1)
        pixels = decoded.to_array(scorer.manifest.table.imaging, (int(width), int(height)))
    image = Image.fromarray(pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., 0])
    return blend_heat_map(image, heat_map, scorer.threshold)


def blend_heat_map(image: Image.Image, heat_map: np.ndarray, threshold: float) -> Image.Image:
    """Tint `image`: transparent where `heat_map` is at most 0, then yellow, and red at `threshold`.

    The colour scale is the same for every image, so a normal image has almost no tint.
    """
    if heat_map.max() <= 0:
        return image.convert("RGB")
    relative = resize_heat_map((heat_map / max(threshold, 0.5)).clip(-1, 2), image.size)
    intensity = Image.fromarray((255 * relative.clip(0, 1)).astype(np.uint8))
    low = Image.new("RGB", image.size, _LOW_COLOR)
    high = Image.new("RGB", image.size, _HIGH_COLOR)
    alpha = intensity.point(lambda value: round(_MAX_OPACITY * value))
    return Image.composite(Image.composite(high, low, intensity), image.convert("RGB"), alpha)
