"""Tracking of deformable objects, such as people who approach the camera.

With rigid objects, a component larger than one object is several objects. With deformable objects
it is more likely one.
"""

import numpy as np
from scipy import ndimage

from oddmill.modalities.video.tracking.foreground import SegmentedFrame, get_box_slices
from oddmill.modalities.video.tracking.frame_state import FrameState
from oddmill.modalities.video.tracking.state_layout import DETECTED_SIZE, POSITION, VISIBLE_FRACTION

# Two tracks may share a component for this many steps before the newer one is terminated.
_MAX_MERGED_STEPS = 8


def has_deformable_objects(tracks: list[np.ndarray]) -> bool:
    """Return whether `tracks`, obtained under the rigid assumption, were rarely fully visible."""
    visible_fractions = np.concatenate([[0], *(track[:, VISIBLE_FRACTION] for track in tracks)])
    return bool(
        visible_fractions.any()
        and np.quantile(visible_fractions[visible_fractions > 0], 0.75) < 0.85
    )


def assign_foreground_components(segmented: SegmentedFrame, state: FrameState) -> np.ndarray:
    """Resize each detection of `state` toward the components that it touches, in place.

    A track that stays merged with an older one is terminated. Returns the unassigned foreground.
    """
    labels = (
        ndimage.label(ndimage.maximum_filter(segmented.foreground, 5))[0] * segmented.foreground
    )
    is_claimed = np.zeros(labels.max() + 1, bool)
    for row in np.flatnonzero(state.detections[:, VISIBLE_FRACTION]).tolist():
        identity = state.identities[row]
        detection = state.detections[row]
        touched_labels = np.setdiff1d(
            labels[get_box_slices(detection[POSITION], detection[DETECTED_SIZE])], 0
        )
        if is_claimed[touched_labels].any():
            identity.merged_step_count += 1
            if identity.merged_step_count > min(_MAX_MERGED_STEPS, identity.detection_count / 2):
                identity.is_terminated = True
                detection[VISIBLE_FRACTION] = 0
        elif len(touched_labels):
            identity.merged_step_count = 0
            points = np.argwhere(np.isin(labels, touched_labels))[:, ::-1] + 0.5
            low, high = np.quantile(points, (0.02, 0.98), axis=0)
            detection[DETECTED_SIZE] += (high - low + 1 - detection[DETECTED_SIZE]) / 2
        is_claimed[touched_labels] = True
    return segmented.foreground & ~is_claimed[labels]
