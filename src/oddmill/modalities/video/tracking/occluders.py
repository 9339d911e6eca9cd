"""Learns static occluders from the pixels where objects are expected but not observed."""

import numpy as np
from scipy import ndimage

from oddmill.modalities.video.tracking.footage import HEIGHT, WIDTH
from oddmill.modalities.video.tracking.foreground import get_box_slices
from oddmill.modalities.video.tracking.state_layout import DETECTED_SIZE, POSITION, VISIBLE_FRACTION
from oddmill.modalities.video.tracking.stored_models import Occluder

# Linear interpolation is unreliable across longer gaps.
_MAX_GAP_STEPS = 14
_MIN_MISS_RATE = 0.3
_MAX_OCCLUDERS = 32


class OcclusionStatistics:
    """Per-pixel counts of expected, missed and occluded objects."""

    def __init__(self) -> None:
        self._expected_counts, self._missed_counts, self._occluded_counts = np.zeros(
            (3, HEIGHT, WIDTH)
        )
        self._step_count = 0

    def add_segment(
        self, foregrounds: list[np.ndarray], tracks: list[tuple[int, np.ndarray]]
    ) -> None:
        """Add a segment's foreground masks, and the first step and detections of each track."""
        self._step_count += len(foregrounds)
        for start, detections in tracks:
            detected_steps = np.flatnonzero(detections[:, VISIBLE_FRACTION])
            steps = np.arange(detected_steps[0], detected_steps[-1] + 1)
            gaps = (
                detected_steps[detected_steps.searchsorted(steps)]
                - detected_steps[detected_steps.searchsorted(steps, "right") - 1]
            )
            positions = np.transpose(
                [
                    np.interp(steps, detected_steps, coordinates)
                    for coordinates in detections[detected_steps, POSITION].T
                ]
            )
            size = np.median(detections[detected_steps, DETECTED_SIZE], axis=0)
            for step, position, gap in zip(steps, positions, gaps, strict=True):
                if gap <= _MAX_GAP_STEPS:
                    center_box = get_box_slices(position, 0.55 * size)
                    self._expected_counts[center_box] += 1
                    self._missed_counts[center_box] += ~foregrounds[start + step][center_box]
                if gap:
                    self._occluded_counts[get_box_slices(position, np.ones(2))] += 1

    def estimate_occluders(
        self, edges: np.ndarray, object_size: np.ndarray
    ) -> tuple[np.ndarray, list[Occluder]]:
        """Return a map of occluder numbers, and the occluders.

        The background's `edges` separate adjacent occluders. Regions much smaller than
        `object_size` are dropped.
        """
        expected, missed = (
            ndimage.gaussian_filter(counts, 1)
            for counts in (self._expected_counts, self._missed_counts)
        )
        is_occluding = missed > _MIN_MISS_RATE * expected + 0.5
        # A uniform surface that occludes over most of its area counts as occluding everywhere.
        surfaces, surface_count = ndimage.label(edges < 0.3)
        votes = np.r_[0, ndimage.mean(is_occluding, surfaces, np.arange(1, surface_count + 1))]
        regions = ndimage.label((is_occluding | (votes[surfaces] > 0.6)) & (edges < 0.3))[0]
        areas = np.bincount(regions.ravel())
        areas[0] = 0
        largest = np.sort(np.argsort(-areas, kind="stable")[:_MAX_OCCLUDERS])
        numbers = np.zeros(len(areas), np.uint8)
        largest = largest[areas[largest] >= 0.7 * object_size.prod()]
        numbers[largest] = np.arange(1, len(largest) + 1)
        occluder_map = numbers[regions]
        distance, nearest = ndimage.distance_transform_edt(occluder_map == 0, return_indices=True)
        occluder_map = np.where(distance < 1.5, occluder_map[*nearest], 0).astype(np.uint8)
        occlusion_density = ndimage.gaussian_filter(self._occluded_counts, object_size[::-1] / 2)
        return occluder_map, [
            self._describe_occluder(occluder_map == number, box, occlusion_density)
            for number, box in enumerate(ndimage.find_objects(occluder_map), 1)
        ]

    def _describe_occluder(
        self, mask: np.ndarray, box: tuple[slice, ...], occlusion_density: np.ndarray
    ) -> Occluder:
        row, column = divmod(int(np.where(mask, occlusion_density, -1).argmax()), WIDTH)
        return Occluder(
            box=(box[1].start, box[0].start, box[1].stop, box[0].stop),
            hides=round(min(self._occluded_counts[mask].sum() / self._step_count, 1), 4),
            place=(column + 0.5, row + 0.5),
        )
