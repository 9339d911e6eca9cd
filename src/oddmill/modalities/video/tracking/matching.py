"""Data association between tracked objects and the foreground of a frame."""

import numpy as np

from oddmill.modalities.video.tracking import state_layout
from oddmill.modalities.video.tracking.foreground import (
    ConnectedComponent,
    SegmentedFrame,
    compute_edge_map,
    get_box_slices,
)
from oddmill.modalities.video.tracking.frame_state import FrameState
from oddmill.modalities.video.tracking.state_layout import (
    DETECTED_SIZE,
    MAX_COLOR_DISTANCE,
    POSITION,
    VARIANCE,
    VISIBLE_FRACTION,
)

NO_MATCH_COST = 1e3


def find_distractors(
    state: FrameState, rows: np.ndarray, positions: np.ndarray, is_visible: np.ndarray
) -> np.ndarray:
    """Return the localizer's `distractors` input: the nearest visible objects of similar color."""
    is_distractor = is_visible & (
        compute_pairwise_distances(state.colors[rows], state.colors) < MAX_COLOR_DISTANCE
    )
    is_distractor[np.arange(len(rows)), rows] = False
    object_positions = np.where(
        state.detections[:, VISIBLE_FRACTION, None] > 0,
        state.detections[:, POSITION],
        state.priors[:, POSITION],
    )
    costs = compute_pairwise_distances(positions, object_positions) + NO_MATCH_COST * ~is_distractor
    nearest = np.argsort(costs)[:, : state_layout.MAX_DISTRACTORS]
    distractors = np.zeros((len(rows), state_layout.MAX_DISTRACTORS, 5), np.float32)
    boxes = np.hstack([object_positions, state.priors[:, state_layout.OBJECT_SIZE]])
    distractors[:, : nearest.shape[1], :4] = boxes[nearest]
    distractors[:, : nearest.shape[1], 4] = np.take_along_axis(is_distractor, nearest, 1)
    return distractors


def compute_pairwise_distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the Euclidean distances (n, m) between `points` (n, d) and `others` (m, d)."""
    return np.sqrt(np.square(points[:, None] - others).sum(2))


def compute_position_nll(
    priors: np.ndarray, positions: np.ndarray, slack: float = 0.05
) -> np.ndarray:
    """Return a heavy-tailed negative log likelihood (objects, positions).

    `slack` is an additional standard deviation, in object sizes.
    """
    slack_variance = np.square(slack * priors[:, state_layout.OBJECT_SIZE])
    variance = (priors[:, VARIANCE] + slack_variance)[:, None]
    squared_distances = (np.square(positions - priors[:, None, POSITION]) / variance).sum(2)
    return np.log(variance).sum(2) / 2 + 4 * np.log1p(squared_distances / 5)


def compute_matching_cost(
    state: FrameState, lost_rows: np.ndarray, positions: np.ndarray, colors: np.ndarray
) -> np.ndarray:
    """Return the cost (lost objects, positions) of each assignment, or `NO_MATCH_COST`."""
    color_distance = (
        compute_pairwise_distances(state.colors[lost_rows], colors) / MAX_COLOR_DISTANCE
    )
    cost = (
        compute_position_nll(state.priors[lost_rows], positions[None], 0.4) + 4 * color_distance**2
    )
    return np.where((color_distance > 1) | (cost > 20), NO_MATCH_COST, cost)


def is_new_object(
    segmented: SegmentedFrame, state: FrameState, component: ConnectedComponent
) -> bool:
    """Return whether `component` is neither part of a tracked object nor a removed one's ghost."""
    is_detected = state.detections[:, VISIBLE_FRACTION] > 0
    max_offset = 0.6 * state.detections[is_detected, DETECTED_SIZE] + component.size / 2 + 2
    touches = (
        np.abs(state.detections[is_detected, POSITION] - component.position) < max_offset
    ).all(1)
    color_distances = compute_pairwise_distances(component.color[None], state.colors[is_detected])[
        0
    ]
    if (touches & (color_distances < MAX_COLOR_DISTANCE)).any():
        return False
    box = get_box_slices(component.position, component.size + 4)
    return (
        compute_edge_map(255 * segmented.layers[:3, *box]).sum()
        > compute_edge_map(segmented.background[:, *box]).sum()
    )
