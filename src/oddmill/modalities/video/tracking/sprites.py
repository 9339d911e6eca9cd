"""Extracts unoccluded objects from unlabelled clips, as training data for the localizer."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from oddmill.errors import TrainingError
from oddmill.modalities.video.tracking.crops import CROP_SIZE, extract_crops
from oddmill.modalities.video.tracking.foreground import (
    ConnectedComponent,
    SegmentedFrame,
    find_connected_components,
)

_MIN_AREA = 14
_MIN_SPRITES = 24


def extract_sprites(segments: Iterable[Iterable[SegmentedFrame]]) -> tuple[Tensor, np.ndarray]:
    """Return sprites (n, 5, 20, 20) and their sizes (n, 2).

    The area of a partly occluded or merged component changes as it moves, so only the more stable
    half of the moving components is used.

    Raises:
        TrainingError: There are too few moving components.
    """
    crops = []
    sizes = []
    changes = []
    for segment in segments:
        recent: list[list[ConnectedComponent]] = []
        for segmented in segment:
            components = find_connected_components(segmented, segmented.foreground, _MIN_AREA)
            for component in components if len(recent) == 3 else []:
                if (change := _compute_area_change(component, recent)) < 0.5:
                    crops.append(_crop_component(segmented, component))
                    sizes.append(component.size)
                    changes.append(change)
            recent = [*recent[-2:], components]
    if len(crops) < 2 * _MIN_SPRITES:
        raise TrainingError(
            f"the clips contain too little motion: {2 * _MIN_SPRITES} detections of moving"
            f" objects are required, got {len(crops)}",
            code="insufficient_motion",
        )
    stable_indices = np.sort(np.argsort(changes, kind="stable")[: len(crops) // 2])
    return torch.from_numpy(np.stack(crops)[stable_indices]), np.array(sizes)[stable_indices]


def _compute_area_change(
    component: ConnectedComponent, recent: list[list[ConnectedComponent]]
) -> float:
    """Return the largest log area ratio over `recent` steps, or infinity if new or stationary."""
    earlier = component
    change = 0.0
    for components in recent[::-1]:
        distances = [
            np.abs((other.position - earlier.position) / component.size).max()
            for other in components
        ]
        if not components or min(distances) > 1:
            return np.inf
        earlier = components[int(np.argmin(distances))]
        change = max(change, abs(np.log(earlier.area / component.area)))
    return change if np.hypot(*(earlier.position - component.position)) > 1 else np.inf


def _crop_component(segmented: SegmentedFrame, component: ConnectedComponent) -> np.ndarray:
    position, size = (
        torch.tensor(vector[None], dtype=torch.float32)
        for vector in (component.position, component.size)
    )
    crop = extract_crops(torch.from_numpy(segmented.layers), position, size)[0].numpy().copy()
    labels = ndimage.label(crop[3] > 0.05)[0]
    center = slice(CROP_SIZE // 2 - 3, CROP_SIZE // 2 + 3)
    center_labels = labels[center, center].ravel()
    crop[3] *= labels == np.bincount(center_labels, center_labels > 0).argmax()
    return crop
