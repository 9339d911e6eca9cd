"""Infers which objects are occluded, by what, and at which position."""

from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage

from oddmill.modalities.video.tracking.footage import HEIGHT, WIDTH
from oddmill.modalities.video.tracking.foreground import SegmentedFrame, get_box_slices
from oddmill.modalities.video.tracking.frame_state import FrameState
from oddmill.modalities.video.tracking.state_layout import (
    OBJECT_SIZE,
    POSITION,
    VARIANCE,
    VISIBLE_FRACTION,
)
from oddmill.modalities.video.tracking.stored_models import SceneModels

MIN_VISIBLE_FRACTION = 0.5
_PIXEL_CENTERS = np.dstack(np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT))) + 0.5
# Below this, no occluder is near the predicted position, and the object counts as lost.
_MIN_OCCLUSION_LIKELIHOOD = 0.003


class OccludedObject(NamedTuple):
    """An occluded object and its most likely occluder.

    Attributes:
        row: Its row in the frame state, or None if it comes from `list_occlusion_priors`.
        occluder_kind: `fixture` for a static occluder, or `object` for a tracked one.
        probability: The probability that this occluder is the one in front.
    """

    row: int | None
    occluder_kind: Literal["fixture", "object"]
    occluder_number: int
    position: np.ndarray
    probability: float


def find_occluded_objects(
    models: SceneModels, segmented: SegmentedFrame, state: FrameState
) -> list[OccludedObject]:
    """Condition the position of each mostly invisible object on being behind an occluder."""
    occluder_count = len(models.metadata.fixtures)
    occluded_objects = []
    for row in np.flatnonzero(
        state.detections[:, VISIBLE_FRACTION] < MIN_VISIBLE_FRACTION
    ).tolist():
        estimate = state.posteriors[row]
        visible_fraction = state.detections[row, VISIBLE_FRACTION]
        occluder_labels = models.occluder_map.astype(int)
        for other in np.argsort(state.detections[:, VISIBLE_FRACTION]):
            if state.detections[other, VISIBLE_FRACTION] > visible_fraction:
                box = get_box_slices(
                    state.posteriors[other, POSITION], state.posteriors[other, OBJECT_SIZE]
                )
                occluder_labels[box][segmented.foreground[box]] = occluder_count + 1 + other
        kernel_size = np.maximum(0.7 * estimate[OBJECT_SIZE][::-1], 1).round().astype(int)
        labels = np.unique(occluder_labels[occluder_labels > 0])
        if not len(labels):
            continue
        coverage = np.array(
            [
                ndimage.uniform_filter((occluder_labels == label) * 1.0, kernel_size)
                for label in labels
            ]
        )
        squared_distances = (
            np.square(_PIXEL_CENTERS - estimate[POSITION]) / (estimate[VARIANCE] + 0.3)
        ).sum(2)
        prior = (1 + squared_distances / 5) ** -3.5
        weights = prior / prior.sum() * coverage.sum(0) ** (1 if visible_fraction else 4)
        if weights.sum() < _MIN_OCCLUSION_LIKELIHOOD:
            continue
        posteriors = weights * coverage / (coverage.sum(0) + 1e-9)
        best = int(posteriors.sum((1, 2)).argmax())
        position = np.average(_PIXEL_CENTERS, (0, 1), posteriors[best].clip(0))
        probability = float(posteriors[best].sum() / posteriors.sum())
        best_label = int(labels[best])
        if best_label <= occluder_count:
            occluded_objects.append(
                OccludedObject(row, "fixture", best_label, position, probability)
            )
        else:
            number = state.identities[best_label - occluder_count - 1].number
            occluded_objects.append(OccludedObject(row, "object", number, position, probability))
    return occluded_objects


def list_occlusion_priors(models: SceneModels) -> list[OccludedObject]:
    """Return the occlusion frequencies from training, in descending order.

    They are the only evidence about fully occluded objects in a still image.
    """
    priors = [
        OccludedObject(None, "fixture", number, np.array(occluder.place), occluder.hides)
        for number, occluder in enumerate(models.metadata.fixtures, 1)
        if occluder.hides
    ]
    return sorted(priors, key=lambda prior: -prior.probability)
