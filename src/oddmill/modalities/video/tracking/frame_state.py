"""The state of all tracked objects at one step."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oddmill.modalities.video.tracking.foreground import SegmentedFrame, get_box_slices
from oddmill.modalities.video.tracking.state_layout import DETECTED_SIZE, POSITION


@dataclass
class TrackIdentity:
    """The mutable record of one track. `number` is 0 until enough detections confirm it."""

    number: int = 0
    detection_count: int = 0
    color_weight: float = 0
    last_seen_step: int = 0
    merged_step_count: int = 0
    is_terminated: bool = False


class Appearance(NamedTuple):
    """An object at its last clear detection, or else at its most visible one.

    `sprite` is RGBA (4, h, w), and `anchor` is the position of the object within it.
    """

    detection: np.ndarray
    sprite: np.ndarray
    anchor: np.ndarray

    @classmethod
    def from_detection(cls, segmented: SegmentedFrame, detection: np.ndarray) -> Appearance:
        rows, columns = get_box_slices(detection[POSITION], detection[DETECTED_SIZE] + 2)
        anchor = detection[POSITION] - (columns.start, rows.start)
        return cls(detection, segmented.layers[:4, rows, columns].copy(), anchor)


@dataclass(frozen=True)
class FrameState:
    """One row per object. `priors` precede the frame's `detections`, and `posteriors` follow."""

    step: int
    identities: list[TrackIdentity]
    appearances: list[Appearance]
    priors: np.ndarray
    posteriors: np.ndarray
    detections: np.ndarray
    colors: np.ndarray

    @classmethod
    def concatenate(cls, states: list[FrameState]) -> FrameState:
        """Concatenate the rows of `states`, with the step of the first."""
        identities = [identity for state in states for identity in state.identities]
        arrays = map(np.concatenate, zip(*(state._arrays for state in states), strict=True))
        return cls(
            states[0].step,
            identities,
            [appearance for state in states for appearance in state.appearances],
            *arrays,
        )

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.priors, self.posteriors, self.detections, self.colors

    def take(self, mask: np.ndarray | list[bool]) -> FrameState:
        rows = np.flatnonzero(mask)
        identities = [self.identities[row] for row in rows]
        appearances = [self.appearances[row] for row in rows]
        return FrameState(
            self.step, identities, appearances, *(array[rows] for array in self._arrays)
        )
