"""Tracking, what-if and what-was accuracy in the toy world, on held-out episodes.

Each baseline is tuned on the ground truth of the training episodes.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from kalman import KalmanTracker
from oddmill.demo.toy_camera import write_episode_video
from oddmill.demo.toy_world import make_toy_episode, make_toy_room
from oddmill.inference.blob import Blob
from oddmill.modalities.video.tracking.foreground import find_connected_components, segment_frames
from oddmill.modalities.video.tracking.frame_state import FrameState
from oddmill.modalities.video.tracking.occluded_objects import (
    OccludedObject,
    find_occluded_objects,
    list_occlusion_priors,
)
from oddmill.modalities.video.tracking.rollout import reverse_time, sample_trajectories
from oddmill.modalities.video.tracking.state_layout import (
    POSITION,
    VARIANCE,
    VISIBLE_FRACTION,
    compute_position_entropy,
)
from oddmill.modalities.video.tracking.stored_models import SceneModels
from oddmill.modalities.video.tracking.tracks import (
    detect_objects_in_image,
    track_confirmed_objects,
    track_objects,
)
from oddmill.modalities.video.tracking.training import SceneTraining
from oddmill.settings.model import VideoSettings
from scene_metrics import MIN_VISIBLE_FRACTION, RecordedEpisode, Tracks

HORIZON_STEPS = 10
SHORT_CLIP_STEPS = 30
MAX_HIDDEN_FRACTION = 0.1
_KALMAN_GRID = {
    "min_area": (15, 30, 50, 70),
    "gate_radius": (6, 12, 20, 30),
    "gate_growth": (0, 0.5, 1, 2, 4),
    "process_variance": (0.01, 0.05, 0.3, 2),
    "max_missed_steps": (5, 10, 20, 40),
}


def episodes(
    room: int, first_seed: int, episode_count: int, directory: Path
) -> list[RecordedEpisode]:
    seeds = range(1_000 * room + first_seed, 1_000 * room + first_seed + episode_count)
    return [
        RecordedEpisode(make_toy_episode(make_toy_room(room), seed), directory / f"{seed}.mp4")
        for seed in seeds
    ]


def trained(clips: list[RecordedEpisode], seed: int) -> SceneModels:
    for clip in clips:
        write_episode_video(clip.episode, clip.path)
    blobs = [Blob.from_path(clip.path.name, clip.path) for clip in clips]
    training = SceneTraining(blobs, VideoSettings(), seed)
    for run_step in training.steps.values():
        run_step()
    return SceneModels(training.files.__getitem__)


def get_track_positions(frame_states: list[FrameState]) -> Tracks:
    return [
        {
            i.number: state[POSITION]
            for i, state in zip(m.identities, m.posteriors, strict=True)
            if i.number
        }
        for m in frame_states
    ]


def find_track_row(state: FrameState, track_number: int) -> int | None:
    numbers = [identity.number for identity in state.identities]
    return numbers.index(track_number) if track_number and track_number in numbers else None


def measure_tracking(clips: list[RecordedEpisode], tracks: list[Tracks]) -> dict[str, float]:
    pairs = list(zip(clips, tracks, strict=True))
    is_identity_kept = np.concatenate(
        [clip.check_identities(clip_tracks) for clip, clip_tracks in pairs]
    )
    errors = np.concatenate(
        [clip.compute_position_errors(clip_tracks) for clip, clip_tracks in pairs]
    )
    return {
        "occlusions": len(is_identity_kept),
        "identity kept": is_identity_kept.mean(),
        "error": errors.mean(),
    }


def measure_kalman_baseline(
    models: SceneModels, train: list[RecordedEpisode], test: list[RecordedEpisode]
) -> dict[str, float]:
    """Tune the baseline by coordinate search on the same foreground, and evaluate it."""
    train_components, test_components = (
        [
            [
                find_connected_components(v, v.foreground, 10)
                for v in segment_frames(c.frames, models.backgrounds)
            ]
            for c in clips
        ]
        for clips in (train, test)
    )

    def compute_identity_rate(tracker: KalmanTracker) -> float:
        pairs = zip(train, train_components, strict=True)
        return np.mean(
            [
                k
                for clip, components in pairs
                for k in clip.check_identities(tracker.track_components(components))
            ]
        )

    best_tracker = KalmanTracker()
    metrics = {}
    for name, grid in (
        ("Kalman", _KALMAN_GRID),
        (
            "Kalman with colour",
            {"color_weight": (10, 30, 100), "gate_radius": (12, 20, 30), "gate_growth": (1, 2, 4)},
        ),
    ):
        for key, values in grid.items():
            best_tracker = max(
                (replace(best_tracker, **{key: value}) for value in values),
                key=compute_identity_rate,
            )
        tracking_metrics = measure_tracking(
            test, [best_tracker.track_components(frames) for frames in test_components]
        )
        metrics |= {f"{name}: {key}": tracking_metrics[key] for key in ("identity kept", "error")}
    return metrics


def measure_uncertainty(
    clips: list[RecordedEpisode], frame_states: list[list[FrameState]]
) -> dict[str, float]:
    """Correlate the prior's entropy with its position error, both before the observation."""
    rows = []
    for clip, clip_states in zip(clips, frame_states, strict=True):
        for (step, object_index), track_number in np.ndenumerate(
            clip.assign_tracks(get_track_positions(clip_states))[:-1]
        ):
            if (row := find_track_row(clip_states[step + 1], track_number)) is not None:
                prior = clip_states[step + 1].priors[row]
                position_error = np.hypot(
                    *(prior[POSITION] - clip.episode.positions[step + 1, object_index])
                )
                is_visible = clip.occlusion_truth[0][step, object_index] >= MIN_VISIBLE_FRACTION
                deviation = np.prod(prior[VARIANCE]) ** 0.25
                rows.append(
                    (
                        compute_position_entropy(prior),
                        position_error,
                        deviation,
                        is_visible,
                        clip.episode.is_erratic[object_index],
                    )
                )
    table = pd.DataFrame(rows, columns=["entropy", "error", "deviation", "visible", "erratic"])
    visible_rows = table[table["visible"]]
    deviations = table.groupby("erratic")["deviation"].median()
    return {
        "rank correlation": spearmanr(table["entropy"], table["error"])[0],
        "rank correlation, visible": spearmanr(visible_rows["entropy"], visible_rows["error"])[0],
        "deviation, steady": deviations[False],
        "deviation, erratic": deviations[True],
    }


def measure_rollouts(
    models: SceneModels, clips: list[RecordedEpisode], frame_states: list[list[FrameState]]
) -> dict:
    """Compare rollouts of visible objects with the best constant-velocity extrapolation."""
    rows = []
    for clip, clip_states in zip(clips, frame_states, strict=True):
        true_positions = clip.episode.positions
        matches = clip.match_tracks(get_track_positions(clip_states))
        for step in range(HORIZON_STEPS, len(clip_states) - HORIZON_STEPS, 5):
            state = clip_states[step]
            forward_positions = sample_trajectories(
                models.forward_motion, state, HORIZON_STEPS, 32, step
            )[:, -1].mean(0)
            backward_trajectories = sample_trajectories(
                models.backward_motion, reverse_time(state), HORIZON_STEPS, 32, step
            )
            for object_index, track_number in enumerate(matches[step]):
                if (row := find_track_row(state, track_number)) is None:
                    continue
                trajectory = true_positions[:, object_index]
                end_position = true_positions[step + HORIZON_STEPS, object_index]
                velocities = [
                    (trajectory[step] - trajectory[step - span]) / span for span in (1, 2, 3, 5)
                ]
                forward_estimates = [
                    forward_positions[row],
                    *(trajectory[step] + HORIZON_STEPS * velocity for velocity in velocities),
                ]
                backward_estimates = [
                    backward_trajectories[:, -1, row].mean(0),
                    trajectory[step] - HORIZON_STEPS * velocities[0],
                ]
                bounces = clip.episode.bounced[
                    step + 1 : step + HORIZON_STEPS + 1, object_index
                ].any()
                rows.append(
                    [
                        *np.linalg.norm(np.array(forward_estimates) - end_position, axis=1),
                        *np.linalg.norm(
                            np.array(backward_estimates) - trajectory[step - HORIZON_STEPS], axis=1
                        ),
                        bounces,
                    ]
                )
    table = np.array(rows)
    mean_errors = table.mean(0)
    bounce_errors = table[table[:, -1] > 0].mean(0)
    return {
        "what-if: error": mean_errors[0],
        "what-if: constant velocity's": mean_errors[1:5].min(),
        "what-if: ratio": mean_errors[0] / mean_errors[1:5].min(),
        "what-if: ratio, paths that bounce": bounce_errors[0] / bounce_errors[1:5].min(),
        "ten steps back: ratio": mean_errors[5] / mean_errors[6],
    }


def measure_occluded_objects(models: SceneModels, clips: list[RecordedEpisode]) -> dict[str, float]:
    """Evaluate each object that is less than 10% visible, at every fourth frame.

    For a clip, the prediction for that object's track must be correct. A single image has no
    identities, so the k most confident predictions count, where k objects are occluded.
    """
    rng = np.random.default_rng(0)
    rows = []
    for clip in clips:
        visible_fractions = clip.occlusion_truth[0]
        occluders = clip.episode.room.occluders
        for step in range(SHORT_CLIP_STEPS, len(visible_fractions), 4):
            if not len(
                object_indices := np.flatnonzero(visible_fractions[step] < MAX_HIDDEN_FRACTION)
            ):
                continue
            start_step = step + 1 - SHORT_CLIP_STEPS
            _, views, clip_states = zip(
                *track_objects(models, clip.frames[start_step : step + 1]), strict=True
            )
            state = clip_states[-1]
            assigned_tracks = clip.assign_tracks(
                get_track_positions(list(clip_states)), start_step
            )[step]
            clip_predictions = find_occluded_objects(models, views[-1], state)
            view, image_state = detect_objects_in_image(models, clip.frames[step].image)
            image_predictions = find_occluded_objects(models, view, image_state)
            image_predictions.sort(
                key=lambda prediction: image_state.detections[prediction.row, VISIBLE_FRACTION]
            )
            barely_visible = [
                prediction
                for prediction in image_predictions
                if image_state.detections[prediction.row, VISIBLE_FRACTION] < 0.25
            ]
            image_predictions = (barely_visible + list_occlusion_priors(models))[
                : len(object_indices)
            ]
            for object_index in object_indices:
                object_predictions = [
                    prediction
                    for prediction in clip_predictions
                    if prediction.row == find_track_row(state, assigned_tracks[object_index])
                ]
                random_occluders = rng.integers(len(occluders), size=(100, len(object_indices)))
                random_positions = rng.uniform(
                    occluders[random_occluders, :2], occluders[random_occluders, 2:]
                )
                distances = np.linalg.norm(
                    random_positions - clip.episode.positions[step, object_index], axis=2
                )
                is_random_hit = (
                    random_occluders == clip.occlusion_truth[1][step, object_index]
                ) & (distances <= clip.episode.widths[object_index])
                rows.append(
                    [
                        any(
                            is_prediction_correct(
                                models, clip, step, object_index, state, prediction
                            )
                            for prediction in object_predictions
                        ),
                        any(
                            is_prediction_correct(
                                models, clip, step, object_index, image_state, prediction
                            )
                            for prediction in image_predictions
                        ),
                        is_random_hit.any(1).mean(),
                    ]
                )
    names = ("what-was: short clip", "what-was: still", "what-was: chance")
    return {"what-was: cases": len(rows)} | dict(zip(names, np.mean(rows, 0), strict=True))


def is_prediction_correct(
    models: SceneModels,
    clip: RecordedEpisode,
    step: int,
    object_index: int,
    state: FrameState,
    prediction: OccludedObject,
) -> bool:
    episode = clip.episode
    true_occluder = clip.occlusion_truth[1][step, object_index]
    occluders = episode.room.occluders
    if prediction.occluder_kind == "fixture":
        box = np.array(models.metadata.fixtures[prediction.occluder_number - 1].box)
        predicted_occluder = np.abs(occluders - box).max(1).argmin()
        is_occluder_match = (
            np.abs(occluders[predicted_occluder] - box).max() <= episode.widths[object_index]
        )
    else:
        occluder_position = (
            state.posteriors[find_track_row(state, prediction.occluder_number), POSITION]
            if prediction.occluder_number
            else np.inf
        )
        distances = np.linalg.norm(episode.positions[step] - occluder_position, axis=1)
        distances[object_index] = np.inf
        predicted_occluder = len(occluders) + distances.argmin()
        is_occluder_match = distances.min() <= episode.widths[object_index] / 2
    position_error = np.hypot(*(prediction.position - episode.positions[step, object_index]))
    return bool(
        is_occluder_match
        and predicted_occluder == true_occluder
        and position_error <= episode.widths[object_index]
    )


def measured(
    models: SceneModels, train: list[RecordedEpisode], test: list[RecordedEpisode]
) -> dict[str, float]:
    frame_states = [
        [state for _, state in track_confirmed_objects(models, clip.frames)] for clip in test
    ]
    return (
        measure_uncertainty(test, frame_states)
        | measure_tracking(test, [get_track_positions(clip_states) for clip_states in frame_states])
        | (measure_kalman_baseline(models, train[:10], test) if train else {})
        | measure_rollouts(
            models, test, [[m for *_, m in track_objects(models, c.frames)] for c in test]
        )
        | measure_occluded_objects(models, test)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rooms", type=int, nargs="+", default=[11])
    parser.add_argument("--episodes", type=int, default=20, help="to test on, in each room")
    options = parser.parse_args()
    metrics = {}
    for room in options.rooms:
        with tempfile.TemporaryDirectory() as temporary_directory:
            train = episodes(room, 0, 20, Path(temporary_directory))
            start_time = time.process_time()
            models = trained(train, room)
            timing = {"seconds to render and train": time.process_time() - start_time}
            test = episodes(room, 500, options.episodes, Path(temporary_directory))
            metrics[f"room {room}"] = measured(models, train, test) | timing
    table = pd.DataFrame(metrics)
    print(table.assign(mean=table.mean(axis=1)).round(3).to_string())


if __name__ == "__main__":
    main()
