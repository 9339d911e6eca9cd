"""The object tracker: predict each position, localize the object there, and correct."""

from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from oddmill.modalities.video.tracking import footage, state_layout
from oddmill.modalities.video.tracking.bodies import assign_foreground_components
from oddmill.modalities.video.tracking.foreground import (
    BackgroundModel,
    ConnectedComponent,
    SegmentedFrame,
    find_connected_components,
    get_box_slices,
)
from oddmill.modalities.video.tracking.frame_state import Appearance, FrameState, TrackIdentity
from oddmill.modalities.video.tracking.matching import (
    NO_MATCH_COST,
    compute_matching_cost,
    compute_pairwise_distances,
    compute_position_nll,
    find_distractors,
    is_new_object,
)
from oddmill.modalities.video.tracking.occlusion_evidence import condition_on_occlusion
from oddmill.modalities.video.tracking.state_layout import (
    DETECTED_SIZE,
    MAX_COLOR_DISTANCE,
    POSITION,
    VARIANCE,
    VISIBLE_FRACTION,
)
from oddmill.modalities.video.tracking.stored_models import SceneModels

MAX_OBJECTS = 32
MAX_UNSEEN_STEPS = 60
_MIN_CONFIRMING_DETECTIONS = 3
_MIN_DETECTED_FRACTION = 0.15


class ObjectTracker:
    """Tracks objects online.

    With a `search_radius`, images are read in full only within that many standard deviations of
    each predicted position, and sparsely elsewhere.
    """

    def __init__(self, models: SceneModels, search_radius: float | None = None) -> None:
        self.search_radius = search_radius
        self.models = models
        self._last_number = 0
        self._median_size = np.array(models.metadata.usual_size, np.float32)
        self._min_area = max(5.0, 0.07 * float(self._median_size.prod()))
        self._occluder_mask = models.occluder_map > 0
        no_estimates = state_layout.make_initial_states(0)
        self.frame_state = FrameState(
            -1,
            [],
            [],
            no_estimates,
            no_estimates,
            _make_empty_detections(0),
            np.empty((0, 3), np.float32),
        )

    def process_frame(
        self, image: np.ndarray | None, background_model: BackgroundModel
    ) -> tuple[SegmentedFrame | None, FrameState]:
        """Advance by one step, and return the segmentation and the new state.

        If `image` is None, all objects are predicted without detections.
        """
        previous = self._drop_expired_tracks()
        priors = self.models.forward_motion.predict_state(previous.posteriors)
        segmented = (
            None
            if image is None
            else background_model.segment_image(image, self._build_read_mask(priors))
        )
        state = replace(
            previous,
            step=previous.step + 1,
            priors=priors,
            detections=_make_empty_detections(len(priors)),
        )
        if segmented is not None:
            is_visible = (
                previous.detections[:, VISIBLE_FRACTION]
                * [identity.number > 0 for identity in previous.identities]
                > 0.25
            )
            self._localize_rows(
                segmented, state, np.arange(len(priors)), priors[:, POSITION], is_visible
            )
            state = self._assign_remaining_foreground(segmented, state)
        self.frame_state = replace(
            state,
            posteriors=self.models.forward_motion.correct_state(state.priors, state.detections),
        )
        if segmented is not None:
            condition_on_occlusion(
                self.frame_state.posteriors,
                state.detections[:, VISIBLE_FRACTION] == 0,
                self._occluder_mask | segmented.foreground,
            )
            for row in np.flatnonzero(state.detections[:, VISIBLE_FRACTION]).tolist():
                self._record_detection(row, segmented)
        return segmented, self.frame_state

    def _build_read_mask(self, priors: np.ndarray) -> np.ndarray | None:
        if self.search_radius is None:
            return None
        read_mask = np.zeros((footage.HEIGHT, footage.WIDTH), bool)
        sizes = priors[:, state_layout.OBJECT_SIZE]
        margins = self.search_radius * np.minimum(np.sqrt(priors[:, VARIANCE]) + 0.3, sizes / 4)
        for position, size in zip(priors[:, POSITION], sizes + 2 * margins, strict=True):
            read_mask[get_box_slices(position, size)] = True
        return read_mask

    def _drop_expired_tracks(self) -> FrameState:
        state = self.frame_state
        half_size = np.array(footage.FRAME_SIZE) / 2
        border_distance = (
            np.abs(state.posteriors[:, POSITION] - half_size)
            - half_size
            - 0.4 * state.posteriors[:, state_layout.OBJECT_SIZE]
        )
        for identity, is_outside in zip(
            state.identities, (border_distance > 0).any(1), strict=True
        ):
            if is_outside:
                timeout_steps = 0
            elif identity.number:
                timeout_steps = MAX_UNSEEN_STEPS
            else:
                timeout_steps = 3 * identity.detection_count
            if state.step - identity.last_seen_step > timeout_steps:
                identity.is_terminated = True
        return state.take([not identity.is_terminated for identity in state.identities])

    def _localize_rows(
        self,
        segmented: SegmentedFrame,
        state: FrameState,
        rows: np.ndarray,
        positions: np.ndarray,
        is_visible: np.ndarray,
    ) -> None:
        """Write the detections of `rows` into `state`.

        If two objects of similar color are detected at one position, the less likely one is marked
        as undetected.
        """
        if not len(rows):
            return
        sizes = state.priors[:, state_layout.OBJECT_SIZE]
        distractors = find_distractors(state, rows, positions, is_visible)
        detections, colors = self.models.localize_objects(
            segmented.layers, positions, sizes[rows], state.colors[rows], distractors
        )
        detections[detections[:, VISIBLE_FRACTION] < _MIN_DETECTED_FRACTION, VISIBLE_FRACTION] = 0
        # The color update rate decreases as evidence accumulates.
        weights = detections[:, VISIBLE_FRACTION] ** 4
        rates = weights / (
            weights + [min(state.identities[row].color_weight, 20) + 1e-3 for row in rows]
        )
        state.colors[rows] += rates[:, None] * (colors - state.colors[rows])
        state.detections[rows] = detections
        is_detected = state.detections[:, VISIBLE_FRACTION] > 0
        positions = state.detections[:, POSITION]
        is_overlapping = (
            np.abs(positions[:, None] - positions) < 0.35 * (sizes[:, None] + sizes) / 2
        ).all(2)
        is_conflict = (
            is_overlapping
            & is_detected
            & (compute_pairwise_distances(state.colors, state.colors) < MAX_COLOR_DISTANCE)
        )
        nll = compute_position_nll(state.priors, positions[:, None])[:, 0]
        nll += [0 if identity.number else 5 for identity in state.identities]
        state.detections[(is_conflict & (nll < nll[:, None])).any(1), VISIBLE_FRACTION] = 0

    def _assign_remaining_foreground(
        self, segmented: SegmentedFrame, state: FrameState
    ) -> FrameState:
        """Match the foreground outside all detections to lost objects, or start new tracks."""
        remaining = segmented.foreground
        # This much foreground indicates a change of illumination or of the camera.
        if remaining.mean() > 0.5:
            return state
        if self.models.metadata.supple:
            remaining = assign_foreground_components(segmented, state)
        for detection in state.detections[state.detections[:, VISIBLE_FRACTION] > 0]:
            remaining[get_box_slices(detection[POSITION], 1.2 * detection[DETECTED_SIZE] + 2)] = (
                False
            )
        components = find_connected_components(segmented, remaining, self._min_area)
        lost_rows = np.flatnonzero(state.detections[:, VISIBLE_FRACTION] == 0)
        if components and len(lost_rows):
            positions = np.array([component.position for component in components])
            colors = np.array([component.color for component in components])
            cost = compute_matching_cost(state, lost_rows, positions, colors)
            rows, columns = linear_sum_assignment(cost)
            is_matched = cost[rows, columns] < NO_MATCH_COST
            is_visible = state.detections[:, VISIBLE_FRACTION] > 0
            self._localize_rows(
                segmented,
                state,
                lost_rows[rows[is_matched]],
                positions[columns[is_matched]],
                is_visible,
            )
            components = [
                component
                for index, component in enumerate(components)
                if index not in columns[is_matched]
            ]
        components = [
            component for component in components if is_new_object(segmented, state, component)
        ]
        components = sorted(components, key=lambda component: -component.area)[
            : MAX_OBJECTS - len(state.identities)
        ]
        return self._add_tracks(segmented, state, components) if components else state

    def _add_tracks(
        self, segmented: SegmentedFrame, state: FrameState, components: list[ConnectedComponent]
    ) -> FrameState:
        positions = np.array([component.position for component in components], np.float32)
        sizes = np.array([component.size for component in components], np.float32)
        colors = np.array([component.color for component in components], np.float32)
        initial_estimates = state_layout.make_initial_states(len(components))
        # Only a small part of a new object may be visible.
        sizes = np.maximum(sizes, 0.9 * self._median_size)
        detections, colors = self.models.localize_objects(
            segmented.layers, positions, sizes, colors
        )
        detections[:, VISIBLE_FRACTION] = np.maximum(detections[:, VISIBLE_FRACTION], 0.01)
        identities = [TrackIdentity() for _ in components]
        appearances = [Appearance.from_detection(segmented, detection) for detection in detections]
        new_state = FrameState(
            state.step,
            identities,
            appearances,
            initial_estimates,
            initial_estimates,
            detections,
            colors,
        )
        return FrameState.concatenate([state, new_state])

    def _record_detection(self, row: int, segmented: SegmentedFrame) -> None:
        identity = self.frame_state.identities[row]
        detection = self.frame_state.detections[row]
        identity.detection_count += 1
        identity.last_seen_step = self.frame_state.step
        clear_fraction = 0.4 if self.models.metadata.supple else 0.93
        if detection[VISIBLE_FRACTION] >= min(
            self.frame_state.appearances[row].detection[VISIBLE_FRACTION], clear_fraction
        ):
            self.frame_state.appearances[row] = Appearance.from_detection(segmented, detection)
        is_confirmed = (
            identity.detection_count >= _MIN_CONFIRMING_DETECTIONS
            and detection[VISIBLE_FRACTION] > 0.4
        )
        identity.color_weight += detection[VISIBLE_FRACTION] ** 4
        if is_confirmed and not identity.number and not self._reidentify_track(row):
            self._last_number += 1
            identity.number = self._last_number

    def _reidentify_track(self, row: int) -> bool:
        """Give the new track at `row` the identity of a lost one, and return whether one matched.

        At its first detection, too little of the object may have been visible to match it.
        """
        state = self.frame_state
        first_step = state.step - state.identities[row].detection_count
        lost_rows = np.flatnonzero(
            [
                identity.number > 0 and identity.last_seen_step <= first_step + 1
                for identity in state.identities
            ]
        )
        lost_rows = lost_rows[state.detections[lost_rows, VISIBLE_FRACTION] == 0]
        cost = compute_matching_cost(
            state, lost_rows, state.detections[row, None, POSITION], state.colors[row, None]
        )
        if not (cost < NO_MATCH_COST).any():
            return False
        lost_row = lost_rows[cost.argmin()]
        state.identities[row] = state.identities[lost_row]
        state.identities[lost_row] = TrackIdentity(is_terminated=True)
        state.identities[row].last_seen_step = state.step
        return True


def _make_empty_detections(count: int) -> np.ndarray:
    return np.zeros((count, sum(state_layout.DETECTION_LAYOUT)), np.float32)
