"""The baseline tracker: a constant-velocity Kalman filter with Hungarian matching."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from oddmill.modalities.video.tracking.foreground import ConnectedComponent


@dataclass(frozen=True)
class KalmanTracker:
    """A multi-object tracker of connected components.

    Attributes:
        gate_radius: The maximum matching distance, in pixels.
        gate_growth: The pixels added to `gate_radius` per step without a match.
        max_missed_steps: The steps without a match after which a track is dropped.
        min_area: Components with fewer pixels are ignored.
        color_weight: The distance in pixels per unit of color difference.
    """

    process_variance: float = 0.3
    measurement_variance: float = 1.0
    gate_radius: float = 12.0
    gate_growth: float = 1.0
    max_missed_steps: int = 20
    min_area: int = 30
    color_weight: float = 0.0

    def track_components(
        self, frames: list[list[ConnectedComponent]]
    ) -> list[dict[int, np.ndarray]]:
        """Return, for each frame, each track's position by track number."""
        transition = np.array([[1.0, 1], [0, 1]])
        process_covariance = self.process_variance * np.array([[0.25, 0.5], [0.5, 1]])
        tracks = dict[int, list]()
        positions = []
        track_count = 0
        for frame in frames:
            components = [component for component in frame if component.area >= self.min_area]
            for track in tracks.values():
                track[:3] = (
                    transition @ track[0],
                    transition @ track[1] @ transition.T + process_covariance,
                    track[2] + 1,
                )
            active_tracks = list(tracks.values())
            cost = np.full((len(tracks), len(components)), 1e6)
            for row, (state, _, missed_steps, color) in enumerate(active_tracks):
                for column, component in enumerate(components):
                    distance = np.hypot(*(state[0] - component.position))
                    distance += self.color_weight * np.abs(color - component.color).max()
                    cost[row, column] = (
                        distance
                        if distance < self.gate_radius + self.gate_growth * missed_steps
                        else 1e6
                    )
            pairs = {
                c: r for r, c in zip(*linear_sum_assignment(cost), strict=True) if cost[r, c] < 1e6
            }
            for column, component in enumerate(components):
                if column not in pairs:
                    track_count += 1
                    initial_state = np.array([component.position, (0, 0)])
                    tracks[track_count] = [
                        initial_state,
                        np.diag([self.measurement_variance, 4]),
                        0,
                        component.color,
                    ]
                    continue
                state, covariance, _, _ = track = active_tracks[pairs[column]]
                gain = covariance[:, :1] / (covariance[0, 0] + self.measurement_variance)
                track[:3] = (
                    state + gain * (component.position - state[0]),
                    covariance - gain * covariance[0],
                    0,
                )
            tracks = {n: track for n, track in tracks.items() if track[2] <= self.max_missed_steps}
            positions.append({n: track[0][0] for n, track in tracks.items()})
        return positions
