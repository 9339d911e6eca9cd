"""Compares tracks with the toy world's ground truth, which no model receives."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from oddmill.demo.toy_camera import compute_occlusion, write_episode_video
from oddmill.demo.toy_world import TOY_FRAME_RATE, Episode
from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.tracking.footage import ResampledFrame, resample_frames

Tracks = list[dict[int, np.ndarray]]

MIN_VISIBLE_FRACTION = 0.8
MAX_OCCLUDED_FRACTION = 0.25


@dataclass
class RecordedEpisode:
    """An episode after encoding to H.264 and decoding."""

    episode: Episode
    path: Path

    @cached_property
    def frames(self) -> list[ResampledFrame]:
        write_episode_video(self.episode, self.path)
        return list(resample_frames(Clip(self.path), 1 / TOY_FRAME_RATE))

    @cached_property
    def occlusion_truth(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_occlusion(self.episode)

    def match_tracks(self, tracks: Tracks, start_step: int = 0) -> np.ndarray:
        """Return (steps, objects): the track within half a width of a visible object, or 0."""
        track_numbers = np.zeros(self.occlusion_truth[0].shape, int)
        for step, positions in enumerate(tracks, start_step):
            visible_indices = np.flatnonzero(self.occlusion_truth[0][step] >= MIN_VISIBLE_FRACTION)
            numbers = list(positions)
            if numbers and len(visible_indices):
                distances = self.episode.positions[step, visible_indices, None] - np.array(
                    list(positions.values())
                )
                distances = (
                    np.linalg.norm(distances, axis=2) / self.episode.widths[visible_indices, None]
                )
                for row, column in zip(
                    *linear_sum_assignment(distances.clip(max=0.6)), strict=True
                ):
                    track_numbers[step, visible_indices[row]] = numbers[column] * (
                        distances[row, column] < 0.5
                    )
        return track_numbers

    def assign_tracks(self, tracks: Tracks, start_step: int = 0) -> np.ndarray:
        """Return (steps, objects): the track that last matched each object, even if occluded."""
        track_numbers = self.match_tracks(tracks, start_step)
        last_match_steps = np.maximum.accumulate(
            (track_numbers > 0) * np.arange(len(track_numbers))[:, None]
        )
        return np.take_along_axis(track_numbers, last_match_steps, 0)

    def iter_occlusions(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield the object index, and up to five visible steps before and after each occlusion.

        An object is occluded while less than a quarter of it is visible. Occlusions that are fewer
        than three visible steps apart are merged.
        """
        for object_index, visible_fractions in enumerate(self.occlusion_truth[0].T):
            visible_indices = np.flatnonzero(visible_fractions >= MIN_VISIBLE_FRACTION)
            runs = np.split(visible_indices, np.flatnonzero(np.diff(visible_indices) > 1) + 1)
            runs = [run for run in runs if len(run) >= 3]
            for before, after in pairwise(runs):
                if visible_fractions[before[-1] : after[0]].min() < MAX_OCCLUDED_FRACTION:
                    yield object_index, before[-5:], after[:5]

    def check_identities(self, tracks: Tracks) -> list[bool]:
        """Return, per occlusion, whether the object's majority track is the same afterwards."""
        track_numbers = self.match_tracks(tracks)

        def get_majority_track(numbers: np.ndarray) -> int:
            return int(np.bincount(numbers, numbers > 0).argmax())

        return [
            get_majority_track(track_numbers[before, object_index])
            == get_majority_track(track_numbers[after, object_index])
            != 0
            for object_index, before, after in self.iter_occlusions()
        ]

    def compute_position_errors(self, tracks: Tracks) -> np.ndarray:
        """Return the distance in pixels from each object to its track, capped at its width."""
        assigned_tracks = self.assign_tracks(tracks)
        episode = self.episode
        errors = np.tile(episode.widths, (len(assigned_tracks), 1))
        for (step, object_index), number in np.ndenumerate(assigned_tracks):
            if number in tracks[step]:
                distance = np.hypot(*(tracks[step][number] - episode.positions[step, object_index]))
                errors[step, object_index] = min(distance, errors[step, object_index])
        return errors.ravel()
