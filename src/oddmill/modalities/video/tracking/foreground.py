"""Background subtraction for a fixed camera."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from oddmill.modalities.video.tracking.footage import HEIGHT, WIDTH, ResampledFrame

SEGMENT_STEPS = 200
# With fewer steps, slow objects would become part of the median background.
_MIN_MEDIAN_STEPS = 60
_MEDIAN_SAMPLE_SIZE = 21
_MIN_FOREGROUND_DISTANCE = 24.0
_EDGE_CONTRAST = 40.0
# The pixels that are always read: one in 16.
_SPARSE_INDICES = np.arange(HEIGHT * WIDTH).reshape(HEIGHT, WIDTH)[1::4, 1::4].ravel()
_REFINEMENT_BOX_SIZE = np.array([13, 13])


class SegmentedFrame(NamedTuple):
    """A frame, separated into foreground and background.

    Attributes:
        layers: Shape (5, 80, 128), in 0..1: RGB normalized to the illumination of the background,
            the foreground confidence, and the edges of the background.
        background: Shape (3, 80, 128), in 0..255.
        read_fraction: The fraction of the pixels that were read.
    """

    layers: np.ndarray
    background: np.ndarray
    read_fraction: float

    @property
    def foreground(self) -> np.ndarray:
        return self.layers[3] > 0.5


def compute_median_image(images: list[np.ndarray]) -> np.ndarray:
    """Return the per-pixel median of a brightness-normalized sample of `images`."""
    sample = np.stack(images[:: math.ceil(len(images) / _MEDIAN_SAMPLE_SIZE)])
    brightness = sample.mean((1, 2, 3), np.float32, keepdims=True) + 1
    normalized = np.sort(sample * (np.median(brightness) / brightness), axis=0)
    return normalized[len(normalized) // 2].round().clip(0, 255).astype(np.uint8)


def compute_edge_map(planes: np.ndarray) -> np.ndarray:
    """Map color `planes` (3, h, w) in 0..255 to edge strengths (h, w) in 0..1."""
    gradients = np.hypot(*np.gradient(planes, axis=(1, 2))).max(0)
    return (2 * gradients / _EDGE_CONTRAST - 0.25).clip(0, 1)


class BackgroundModel:
    """A set of background images. Each frame is compared with the most similar one."""

    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self.planes = np.stack([image.transpose(2, 0, 1) for image in images]).astype(
            np.float32, "C"
        )
        self._background_layers = np.zeros((len(self.planes), 5, HEIGHT, WIDTH), np.float32)
        for background_layers, planes in zip(self._background_layers, self.planes, strict=True):
            background_layers[:3] = planes / 255
            background_layers[4] = compute_edge_map(planes)
            # The image border occludes objects, so it counts as an edge.
            background_layers[4, [0, -1]] = background_layers[4, :, [0, -1]] = 1
        self._samples = self.planes[..., 1::8, 1::8].reshape(len(self.planes), -1) + 1

    def segment_image(
        self, image: np.ndarray, read_mask: np.ndarray | None = None
    ) -> SegmentedFrame:
        """Segment `image` (80, 128, 3).

        With a `read_mask`, only one pixel in 16 is read outside the mask. The others count as
        background, except around a pixel that is foreground.
        """
        sample = image[1::8, 1::8].transpose(2, 0, 1).ravel() + np.float32(1)
        gains = np.sort(self._samples / sample)[:, len(sample) // 2].clip(0.25, 4)
        residuals = np.sort(np.abs(gains[:, None] * sample - self._samples))
        best_index = residuals.mean(1).argmin()
        threshold = (
            max(_MIN_FOREGROUND_DISTANCE, 10 * residuals[best_index, len(sample) // 2]) / 255
        )
        layers = self._background_layers[best_index].copy()
        pixels = image.reshape(-1, 3)
        flat_layers = layers.reshape(5, -1)

        def compare_pixels(indices: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
            normalized = pixels[indices].T.astype(np.float32, "C") * (gains[best_index] / 255)
            background_layers = flat_layers[:, indices]
            distance = np.sqrt(np.square(normalized - background_layers[:3]).sum(0))
            # Edges get a higher threshold, because of camera shake and ringing artifacts.
            return normalized, (distance / (threshold * (1 + background_layers[4] / 2)) - 1).clip(
                0, 1
            )

        indices: np.ndarray | slice = slice(None)
        if read_mask is not None:
            read_mask = read_mask.copy()
            for pixel in _SPARSE_INDICES[
                (compare_pixels(_SPARSE_INDICES)[1] > 0.5) & ~read_mask.ravel()[_SPARSE_INDICES]
            ].tolist():
                read_mask[
                    get_box_slices(np.array(divmod(pixel, WIDTH)[::-1]) + 0.5, _REFINEMENT_BOX_SIZE)
                ] = True
            indices = np.flatnonzero(read_mask)
        flat_layers[:3, indices], flat_layers[3, indices] = compare_pixels(indices)
        if read_mask is not None:
            read_mask.ravel()[_SPARSE_INDICES] = True
        return SegmentedFrame(
            layers, self.planes[best_index], 1 if read_mask is None else float(read_mask.mean())
        )

    def is_valid_for(self, images: list[np.ndarray]) -> bool:
        """Return whether a sparse sample of `images` shows no permanent change of the scene."""
        empty_mask = np.zeros((HEIGHT, WIDTH), bool)
        sample = images[:: math.ceil(len(images) / 5)]
        masks = [self.segment_image(image, empty_mask).foreground for image in sample]
        return bool(np.all(masks, 0).sum() < 8)


def attach_backgrounds(
    frames: Iterable[ResampledFrame], known_backgrounds: list[np.ndarray], is_adaptive: bool = False
) -> Iterator[tuple[ResampledFrame, BackgroundModel]]:
    """Pair each frame with a model of `known_backgrounds` and of its segment's median.

    The median accounts for moved furniture. It reads whole images, so with `is_adaptive` it is
    computed only if the current model is no longer valid.
    """
    stream = iter(frames)
    background_model = BackgroundModel(known_backgrounds)
    while segment := list(islice(stream, SEGMENT_STEPS)):
        images = [frame.image for frame in segment if frame.image is not None]
        has_enough_frames = images and len(segment) >= _MIN_MEDIAN_STEPS
        if has_enough_frames and not (is_adaptive and background_model.is_valid_for(images)):
            background_model = BackgroundModel([compute_median_image(images), *known_backgrounds])
        yield from ((frame, background_model) for frame in segment)


def segment_frames(
    frames: Iterable[ResampledFrame], known_backgrounds: list[np.ndarray]
) -> Iterator[SegmentedFrame | None]:
    """Yield the segmentation of each of `frames`, or None for a step without an image."""
    for frame, background_model in attach_backgrounds(frames, known_backgrounds):
        yield None if frame.image is None else background_model.segment_image(frame.image)


class ConnectedComponent(NamedTuple):
    """`position` is the centroid and `size` the box size, both as (x, y). `color` is in 0..1."""

    position: np.ndarray
    size: np.ndarray
    color: np.ndarray
    area: int


def find_connected_components(
    segmented: SegmentedFrame, mask: np.ndarray, min_area: float
) -> list[ConnectedComponent]:
    """Return the connected components of `mask` that have at least `min_area` pixels."""
    if mask.sum() < min_area:
        return []
    labels = ndimage.label(mask)[0]
    components = []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        inside = labels[box] == label
        if (area := int(inside.sum())) >= min_area:
            rows, columns = inside.nonzero()
            position = np.array([columns.mean() + box[1].start, rows.mean() + box[0].start]) + 0.5
            color = np.median(segmented.layers[:3, *box][:, inside], axis=1)
            components.append(
                ConnectedComponent(position, np.array(inside.shape[::-1], float), color, area)
            )
    return components


def get_box_slices(position: np.ndarray, size: np.ndarray) -> tuple[slice, slice]:
    """Return the row and column slices of the box of `size` centered at `position` (x, y)."""
    (left, top) = (position - size / 2).tolist()
    (right, bottom) = (position + size / 2).tolist()
    return (
        slice(max(round(top), 0), max(round(bottom), 0)),
        slice(max(round(left), 0), max(round(right), 0)),
    )
