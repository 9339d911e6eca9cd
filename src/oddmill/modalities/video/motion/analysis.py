"""Motion detection for a fixed camera, robust to illumination changes and noise."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from oddmill.modalities.video.decoding.clip import Clip, FrameScaler

_MAX_SIDE_PIXELS = 160
_STEP_SECONDS = 0.1
# Long enough for a slow walker to move a pixel.
_LAG_SECONDS = 0.4
# The frames that share one background, and their overlap with the next segment.
_SEGMENT_FRAMES = 300
_OVERLAP_FRAMES = 100
_MIN_GRAY_LEVEL_CHANGE = 10.0
_MIN_BLOB_PIXELS = 8


class FrameMotion(NamedTuple):
    """The motion in a frame that represents `duration` seconds.

    Attributes:
        change_rate: The fraction of the image that changes per second.
        boxes: The top, left, bottom and right of each moving blob (n, 4), as image fractions.
    """

    seconds: float
    duration: float
    brightness: float
    change_rate: float
    boxes: np.ndarray


def analyze_motion(clip: Clip) -> Iterator[FrameMotion]:
    """Yield the motion of at most ten frames per second of `clip`."""
    times: list[float] = []
    images: list[np.ndarray] = []
    first_pending = 0
    for seconds, image in _sample_images(clip):
        times.append(seconds)
        images.append(image)
        if len(times) == _SEGMENT_FRAMES:
            # The last frames are deferred until the frames after them are available.
            deferred_count = round(_LAG_SECONDS / _STEP_SECONDS) + 1
            yield from _analyze_segment(
                np.array(times),
                np.array(images),
                range(first_pending, _SEGMENT_FRAMES - deferred_count),
            )
            times = times[-_OVERLAP_FRAMES:]
            images = images[-_OVERLAP_FRAMES:]
            first_pending = _OVERLAP_FRAMES - deferred_count
    yield from _analyze_segment(np.array(times), np.array(images), range(first_pending, len(times)))


def _sample_images(clip: Clip) -> Iterator[tuple[float, np.ndarray]]:
    width = clip.metadata.width
    height = clip.metadata.height
    scale_factor = min(_MAX_SIDE_PIXELS / max(width, height), 1)
    scaler = FrameScaler(max(round(width * scale_factor), 2), max(round(height * scale_factor), 2))
    period = -1
    for _, seconds, frame in clip.decode_frames():
        if period < (period := int(seconds / _STEP_SECONDS + 1e-3)):
            yield seconds, scaler(frame)


def _analyze_segment(
    times: np.ndarray, images: np.ndarray, indices: range
) -> Iterator[FrameMotion]:
    """Detect blobs that differ from the background and from both neighboring frames.

    Frame differences alone would split a uniform object into its two ends, and would persist after
    it stops.
    """
    subsample = slice(None, None, math.ceil(len(times) / 25))
    normalized = _normalize_illumination(images, np.median(images[subsample], axis=0))
    background = np.median(normalized[subsample], axis=0)
    edges = _compute_gradient_magnitude(background)
    durations = np.gradient(times) if len(times) > 1 else np.zeros(1)
    for index in indices:
        before = max(int(times.searchsorted(times[index] - _LAG_SECONDS + 0.01)) - 1, 0)
        after = min(int(times.searchsorted(times[index] + _LAG_SECONDS - 0.01)), len(times) - 1)
        # At either end of the clip, only one neighbor is available.
        neighbors = [neighbor for neighbor in (before, after) if neighbor != index]
        changes = [
            _threshold_difference(normalized[index] - normalized[neighbor])
            for neighbor in neighbors
        ]
        boxes = np.empty((0, 4))
        change_rate = 0.0
        if changes and all(change.sum() >= _MIN_BLOB_PIXELS / 2 for change in changes):
            boxes = _find_moving_blobs(normalized[index], background, edges, changes)
        if len(boxes):
            change_rate = float(
                np.sum(changes) / normalized[index].size / (times[after] - times[before]) / 2
            )
        brightness = float(images[index].mean()) / 255
        yield FrameMotion(
            float(times[index]), float(durations[index]), brightness, change_rate, boxes
        )


def _normalize_illumination(images: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Match each image to `reference` with a gain and an offset, fitted to the static pixels."""
    x = images[:, ::3, ::3].reshape(len(images), -1).astype(np.float32)
    y = reference[::3, ::3].ravel().astype(np.float32)
    gain = np.ones((len(x), 1), np.float32)
    offset = np.median(x - y, axis=1, keepdims=True)
    for _ in range(3):
        errors = np.abs(x - gain * y - offset)
        is_inlier = errors <= 3 * np.median(errors, axis=1, keepdims=True) + 1
        weights = (is_inlier / is_inlier.sum(1, keepdims=True)).astype(np.float32)
        mean_x = (weights * x).sum(1, keepdims=True)
        mean_y = weights @ y[:, None]
        covariance = (weights * (x - mean_x) * (y - mean_y)).sum(1, keepdims=True)
        variance = (weights * (y - mean_y) ** 2).sum(1, keepdims=True)
        # A flat background does not determine the gain, so it is regularized toward 1.
        gain = ((covariance + 4) / (variance + 4)).clip(0.2, 5)
        offset = mean_x - gain * mean_y
    normalized = (images - offset[:, :, None]) / gain[:, :, None]
    return ndimage.gaussian_filter(normalized, 0.7, radius=1, axes=(1, 2))


def _threshold_difference(difference: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(difference)
    sample = magnitudes[::4, ::4].ravel()
    deviation = 1.48 * np.partition(sample, len(sample) // 2)[len(sample) // 2]
    return magnitudes > max(5 * deviation, _MIN_GRAY_LEVEL_CHANGE)


def _compute_gradient_magnitude(image: np.ndarray) -> np.ndarray:
    return np.hypot(*np.gradient(image))


def _find_moving_blobs(
    image: np.ndarray,
    background: np.ndarray,
    background_edges: np.ndarray,
    changes: list[np.ndarray],
) -> np.ndarray:
    labels, _ = ndimage.label(_threshold_difference(image - background), np.ones((3, 3)))
    boxes = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        padded_box = tuple(
            slice(max(extent.start - 2, 0), extent.stop + 2) for extent in (rows, columns)
        )
        blob = labels[padded_box] == label
        if blob.sum() < _MIN_BLOB_PIXELS or any(
            (change[padded_box] & blob).sum() < 2 for change in changes
        ):
            continue
        # Reject the ghost of a removed object, whose outline is only in the background.
        if (
            _compute_gradient_magnitude(image[padded_box])[blob].sum()
            >= 0.8 * background_edges[padded_box][blob].sum()
        ):
            boxes.append((rows.start, columns.start, rows.stop, columns.stop))
    return np.reshape(boxes, (-1, 4)) / np.tile(image.shape, 2)
