"""Synthetic defects, drawn on held-out images, to evaluate detectors without labels."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from oddmill.inference.blob import Blob, make_blob_batch
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.io.files import hash_file, hash_json
from oddmill.training.synthetic_anomalies import SyntheticAnomalies

type Defect = tuple[np.ndarray, np.ndarray]
"""The defect's pixels, and its alpha mask from 0 to 1."""

_CANVAS_SIZE = 448


def _render_mask(pixels: np.ndarray, draw: Callable[[ImageDraw.ImageDraw], None]) -> np.ndarray:
    """Draw on a canvas of fixed size, so that a defect is the same at any image resolution."""
    canvas = Image.new("L", (_CANVAS_SIZE, _CANVAS_SIZE))
    draw(ImageDraw.Draw(canvas))
    blurred = canvas.filter(ImageFilter.GaussianBlur(1)).resize(pixels.shape[1::-1])
    return np.asarray(blurred)[..., None] / 255


def _make_polygon_mask(
    pixels: np.ndarray, rng: np.random.Generator, min_radius: float, max_radius: float
) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    radii = rng.uniform(min_radius, max_radius) * rng.uniform(0.6, 1.3, (12, 1))
    vertices = rng.uniform(0.2, 0.8, 2) + radii * np.column_stack([np.cos(angles), np.sin(angles)])
    coordinates = (_CANVAS_SIZE * vertices).ravel().tolist()
    return _render_mask(pixels, lambda draw: draw.polygon(coordinates, 255))


def _shift_brightness(
    pixels: np.ndarray, rng: np.random.Generator, min_strength: float, max_strength: float
) -> np.ndarray:
    """Brighten dark pixels and darken the others, so that the change is always visible."""
    strength = rng.uniform(min_strength, max_strength)
    dark_threshold = rng.uniform(30, 120)
    return pixels + strength * (255 * (pixels.mean(2, keepdims=True) < dark_threshold) - pixels)


def make_scratch(pixels: np.ndarray, rng: np.random.Generator) -> Defect:
    """Return a thin, slightly curved line."""
    angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.25, 10).cumsum()
    steps = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(0.01, 0.03)
    coordinates = (_CANVAS_SIZE * (rng.uniform(0.2, 0.8, 2) + steps.cumsum(0))).ravel().tolist()
    width = int(rng.integers(2, 6))
    mask = _render_mask(pixels, lambda draw: draw.line(coordinates, 255, width))
    return _shift_brightness(pixels, rng, 0.3, 0.7), mask


def make_spot(pixels: np.ndarray, rng: np.random.Generator) -> Defect:
    """Return a small region of high contrast."""
    return _shift_brightness(pixels, rng, 0.3, 0.8), _make_polygon_mask(pixels, rng, 0.012, 0.035)


def make_stain(pixels: np.ndarray, rng: np.random.Generator) -> Defect:
    """Return a large region with a small colour offset, which preserves the texture."""
    offset = rng.choice([-1, 1]) * rng.uniform(15, 40) + rng.normal(0, 8, pixels.shape[2])
    return pixels + offset, _make_polygon_mask(pixels, rng, 0.06, 0.18)


def make_cut_paste(pixels: np.ndarray, rng: np.random.Generator) -> Defect:
    """Return a rotated region from elsewhere in the image, as in CutPaste (Li et al. 2021)."""
    shift = (rng.uniform(0.1, 0.9, 2) * len(pixels)).astype(int).tolist()
    return np.roll(np.rot90(pixels), shift, (0, 1)), _make_polygon_mask(pixels, rng, 0.05, 0.13)


def make_dent(pixels: np.ndarray, rng: np.random.Generator) -> Defect:
    """Return a region that is warped by a sinusoidal displacement."""
    size = len(pixels)
    grid = np.indices(pixels.shape[:2])
    displacement = np.sin(grid[::-1] / size * rng.uniform(30, 60) + rng.uniform(0, 6, (2, 1, 1)))
    rows, columns = (grid + 0.03 * size * displacement).clip(0, size - 1).astype(int)
    return pixels[rows, columns], _make_polygon_mask(pixels, rng, 0.08, 0.18)


def _apply_defect(make_defect: Callable[..., Defect], seed: int, pixels: np.ndarray) -> np.ndarray:
    defect, alpha = make_defect(pixels.astype(float), np.random.default_rng(seed))
    return (pixels + alpha * (defect - pixels)).clip(0, 255).round().astype(np.uint8)


def make_synthetic_anomalies(
    source: FeatureBatch, count: int, seed: int, for_gate: bool = False
) -> SyntheticAnomalies:
    """Return `count` defective images of each family. `for_gate` adds the family `dent`.

    A defect depends only on its image and `seed`, so its cached features stay valid across runs.
    """
    # The keys are stored in leaderboards and MLflow metrics.
    families = {
        "scratch": make_scratch,
        "spot": make_spot,
        "stain": make_stain,
        "misplaced": make_cut_paste,
    }
    if for_gate:
        families["dent"] = make_dent
    code_digest = hash_file(Path(__file__))
    blobs: list[Blob] = []
    names: list[str] = []
    source_indices: list[int] = []
    for name, make_defect in families.items():
        index_by_key = {
            hash_json([blob.digest, name, seed, repetition]): index
            for index, blob in enumerate(source.source_refs)
            for repetition in range(math.ceil(count / len(source)))
        }
        for key in sorted(index_by_key)[:count]:
            index = index_by_key[key]
            transform = partial(_apply_defect, make_defect, int(key[16:32], 16))
            # A code change invalidates cached features, but must not change the random draws.
            digest = hash_json([key, code_digest])
            blobs.append(replace(source.source_refs[index], digest=digest, transform=transform))
            names.append(name)
            source_indices.append(index)
    return SyntheticAnomalies(
        make_blob_batch(blobs, source.schema), np.array(names), np.array(source_indices)
    )
