"""Counts each moving object once, even if objects cross, stop and resume."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from oddmill.modalities.video.motion.analysis import FrameMotion

# A track counts after it has had a blob of its own for this long.
_CONFIRMATION_SECONDS = 0.55
_TRACK_TIMEOUT_SECONDS = 0.35
# In image widths per second.
_MAX_SPEED = 0.6
_MAX_TRACKS = 256
_NO_MATCH_COST = 1e3


@dataclass(eq=False)
class _Track:
    box: np.ndarray
    last_seen_time: float
    visible_seconds: float = 0.0

    @property
    def is_confirmed(self) -> bool:
        return self.visible_seconds >= _CONFIRMATION_SECONDS

    @property
    def is_at_border(self) -> bool:
        return bool(self.box.min() <= 0.01 or self.box.max() >= 0.99)


class BlobCounter:
    """Counts confirmed tracks in `blob_count`.

    A track whose blob merges with another follows the merged blob until they separate. A track that
    stops away from the border is retained.
    """

    def __init__(self) -> None:
        self.blob_count = 0
        self._tracks: list[_Track] = []
        self._previous_time = 0.0

    def add_frame(self, motion: FrameMotion) -> None:
        now = motion.seconds
        boxes = motion.boxes
        self._tracks = [
            track
            for track in self._tracks[-_MAX_TRACKS:]
            if self._previous_time - track.last_seen_time <= _TRACK_TIMEOUT_SECONDS
            or (track.is_confirmed and not track.is_at_border)
        ]
        if len(boxes):
            assignments = self._assign_tracks(boxes, now)
            for index, box in enumerate(boxes):
                if (track := assignments.get(index)) is None:
                    self._tracks.append(track := _Track(box, now))
                was_confirmed = track.is_confirmed
                track.box = box
                track.last_seen_time = now
                track.visible_seconds += motion.duration
                self.blob_count += track.is_confirmed and not was_confirmed
        self._previous_time = now

    def _assign_tracks(self, boxes: np.ndarray, now: float) -> dict[int, _Track]:
        tracks = self._tracks
        if not tracks:
            return {}
        track_boxes = np.array([track.box for track in tracks])[:, None]
        gaps = np.maximum(
            track_boxes[..., :2] - boxes[:, 2:], boxes[:, :2] - track_boxes[..., 2:]
        ).max(2)
        # A moving object keeps its track in preference to a stationary or unconfirmed one.
        penalties = np.array(
            [
                (track.last_seen_time < self._previous_time) + (not track.is_confirmed) / 2
                for track in tracks
            ]
        )
        costs = np.abs(track_boxes - boxes).mean(2) + 0.1 * penalties[:, None]
        costs[gaps > _MAX_SPEED * (now - self._previous_time)] = _NO_MATCH_COST
        pairs = zip(*linear_sum_assignment(costs), strict=True)
        assignments = {
            int(blob): tracks[row] for row, blob in pairs if costs[row, blob] < _NO_MATCH_COST
        }
        for track, gap in zip(tracks, gaps, strict=True):
            is_merged = (
                track.is_confirmed
                and track.last_seen_time == self._previous_time
                and gap.min() <= 0
            )
            if is_merged and track not in assignments.values():
                track.box = boxes[gap.argmin()]
                track.last_seen_time = now
        return assignments
