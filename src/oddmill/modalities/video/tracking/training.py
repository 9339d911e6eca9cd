"""Trains the scene models on unlabelled clips, each on the output of the previous one."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import islice
from statistics import median_low
from typing import Any

import numpy as np
import torch

from oddmill.encoders.devices import use_seed
from oddmill.encoders.training import LossHistory, Network, train_network
from oddmill.inference.blob import Blob
from oddmill.modalities.video.decoding.clip import Clip
from oddmill.modalities.video.decoding.frame_samples import load_frame_sample
from oddmill.modalities.video.inputs import group_rows_by_clip
from oddmill.modalities.video.tracking import state_layout, stored_models
from oddmill.modalities.video.tracking.bodies import has_deformable_objects
from oddmill.modalities.video.tracking.footage import (
    DEFAULT_STEP_SECONDS,
    HEIGHT,
    WIDTH,
    ResampledFrame,
    resample_frames,
)
from oddmill.modalities.video.tracking.foreground import (
    SEGMENT_STEPS,
    BackgroundModel,
    SegmentedFrame,
    compute_edge_map,
    compute_median_image,
    segment_frames,
)
from oddmill.modalities.video.tracking.localizer import Localizer
from oddmill.modalities.video.tracking.motion import CorrectionStep, MotionModel, PredictionStep
from oddmill.modalities.video.tracking.occluders import OcclusionStatistics
from oddmill.modalities.video.tracking.sprites import extract_sprites
from oddmill.modalities.video.tracking.tracks import (
    extract_tracklets,
    extrapolate_past_border,
    group_detections_by_object,
    track_confirmed_objects,
)
from oddmill.progress import track_progress
from oddmill.settings import Settings
from oddmill.settings.model import VideoSettings
from oddmill.training.model_search import single_threaded_training
from oddmill.training.onnx_export import export_to_onnx
from oddmill.training.splits import Sample

ADAPTIVE_SEARCH_RADIUS = 5.0

_MAX_BACKGROUNDS = 8
_MAX_CLIPS = 200
_SEGMENT_MARGIN_STEPS = 5


class SceneTraining:
    """Call each of `steps` in order. `files` then holds what `SceneModels` reads."""

    def __init__(self, clips: list[Blob], settings: VideoSettings, seed: int) -> None:
        self.clips = clips
        self.settings = settings
        self.seed = seed
        self.parameters = settings.model_dump(include={"scene_frames", "scene_steps"})
        self.files: dict[str, bytes] = {}
        self.steps: dict[str, Callable[[], LossHistory]] = {
            "finder": single_threaded_training()(self._train_localizer),
            "forward": single_threaded_training()(self._train_forward_model),
            "backward": single_threaded_training()(self._train_backward_model),
        }

    @classmethod
    def from_sample(cls, sample: Sample, settings: Settings) -> SceneTraining:
        """Use the clips of `sample` that have rows outside the anomalies and the test set."""
        rows = sample.take(~sample.is_anomalous & ~sample.is_test_set)
        clips = sorted(
            (blob for blob, _ in group_rows_by_clip(rows.feature_batch)),
            key=lambda blob: blob.digest,
        )
        return cls(clips[:_MAX_CLIPS], settings.video, settings.seed)

    def _train_localizer(self) -> LossHistory:
        frame_rate = median_low(Clip(blob).metadata.frame_rate for blob in self.clips)
        # A whole number of frames at the median frame rate, so that steps are evenly spaced.
        step_seconds = round(
            max(round(DEFAULT_STEP_SECONDS * frame_rate - 0.01), 1) / frame_rate, 6
        )
        self._segments = _sample_active_segments(
            self.clips, step_seconds, self.settings.scene_frames, self.seed
        )
        self._backgrounds = _select_backgrounds(self._segments)
        crops, sizes = extract_sprites(
            map(self._iter_segmented_frames, track_progress(self._segments, "segment"))
        )
        localizer, history = self._fit_network(Localizer, crops, 6, 64, 4e-3)
        self._metadata = stored_models.SceneMetadata(
            step=step_seconds, usual_size=np.median(sizes, axis=0).tolist()
        )
        example_inputs = {
            "places": torch.ones(2, 2),
            "sizes": torch.ones(2, 2),
            "colours": torch.ones(2, 3),
        }
        example_inputs["rivals"] = torch.ones(2, state_layout.MAX_DISTRACTORS, 5)
        self.files |= {
            stored_models.OCCLUDERS_FILE: stored_models.encode_png(
                np.zeros((HEIGHT, WIDTH), np.uint8)
            ),
            stored_models.SCENE_MANIFEST_FILE: stored_models.serialize_scene_metadata(
                self._metadata
            ),
            stored_models.BACKGROUNDS_FILE: stored_models.encode_png(np.vstack(self._backgrounds)),
            "finder.onnx": export_to_onnx(
                localizer,
                ["sightings", "shades"],
                False,
                layers=torch.ones(5, HEIGHT, WIDTH),
                **example_inputs,
            ),
        }
        return history

    def _train_forward_model(self) -> LossHistory:
        """Alternate between tracking and training, starting from the untrained model."""
        with use_seed(self.seed):
            self._motion = MotionModel().eval()
        combined_history = LossHistory()
        for iteration in range(2):
            self._export_motion_model(self._motion, "forward")
            self._collect_tracks()
            if not iteration and has_deformable_objects(self._forward_tracks):
                self._update_metadata(supple=True)
                self._collect_tracks()
            self._motion, history = self._fit_motion_model(self._forward_tracks, 0.5)
            combined_history.steps += [
                step + max(combined_history.steps, default=-1) + 1 for step in history.steps
            ]
            combined_history.training += history.training
            combined_history.held_out += history.held_out
        self._export_motion_model(self._motion, "forward")
        return combined_history

    def _train_backward_model(self) -> LossHistory:
        motion, history = self._fit_motion_model(self._backward_tracks, 0.3)
        self._export_motion_model(motion, "backward")
        self._update_metadata(reach=ADAPTIVE_SEARCH_RADIUS if self.settings.adaptive else None)
        return history

    def _collect_tracks(self) -> None:
        """Track all segments, and estimate the static occluders."""
        models = stored_models.SceneModels(self.files.__getitem__)
        statistics = OcclusionStatistics()
        self._forward_tracks: list[np.ndarray] = []
        self._backward_tracks: list[np.ndarray] = []
        for segment in track_progress(self._segments, "segment"):
            tracks = group_detections_by_object(
                state for _, state in track_confirmed_objects(models, segment)
            )
            full_mask = np.ones((HEIGHT, WIDTH), bool)
            segmented_frames = segment_frames(segment, self._backgrounds)
            statistics.add_segment(
                [
                    segmented.foreground if segmented else full_mask
                    for segmented in segmented_frames
                ],
                tracks,
            )
            for start, track in tracks:
                # A track that ends with the segment does not imply that the object exited.
                last_detected = np.flatnonzero(track[:, state_layout.VISIBLE_FRACTION])[-1]
                steps_to_end = len(segment) - start - last_detected
                self._forward_tracks.append(
                    extrapolate_past_border(track)
                    if steps_to_end > _SEGMENT_MARGIN_STEPS
                    else track
                )
                self._backward_tracks.append(
                    extrapolate_past_border(track[::-1])
                    if start > _SEGMENT_MARGIN_STEPS
                    else track[::-1]
                )
        edges = compute_edge_map(self._backgrounds[0].transpose(2, 0, 1).astype(float))
        occluder_map, occluders = statistics.estimate_occluders(
            edges, np.array(self._metadata.usual_size)
        )
        self.files[stored_models.OCCLUDERS_FILE] = stored_models.encode_png(occluder_map)
        self._update_metadata(fixtures=occluders)

    def _update_metadata(self, **fields: Any) -> None:
        self._metadata = self._metadata.model_copy(update=fields)
        self.files[stored_models.SCENE_MANIFEST_FILE] = stored_models.serialize_scene_metadata(
            self._metadata
        )

    def _iter_segmented_frames(self, segment: list[ResampledFrame]) -> Iterator[SegmentedFrame]:
        return (
            segmented
            for segmented in segment_frames(segment, self._backgrounds)
            if segmented is not None
        )

    def _fit_motion_model(
        self, tracks: list[np.ndarray], step_fraction: float
    ) -> tuple[MotionModel, LossHistory]:
        def build_network() -> MotionModel:
            return deepcopy(self._motion).requires_grad_(True)

        return self._fit_network(
            build_network, torch.from_numpy(extract_tracklets(tracks)), step_fraction, 96, 1e-2
        )

    def _fit_network(
        self,
        build_network: Callable[[], Network],
        x: torch.Tensor,
        step_fraction: float,
        batch_size: int,
        learning_rate: float,
    ) -> tuple[Any, LossHistory]:
        steps = round(step_fraction * self.settings.scene_steps)
        return train_network(
            build_network,
            x,
            steps=steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            seed=self.seed,
        )

    def _export_motion_model(self, motion: MotionModel, name: str) -> None:
        estimates = torch.ones(2, sum(state_layout.STATE_LAYOUT))
        detections = torch.ones(2, sum(state_layout.DETECTION_LAYOUT))
        self.files[f"{name}-prior.onnx"] = export_to_onnx(
            PredictionStep(motion), "next", beliefs=estimates
        )
        self.files[f"{name}-posterior.onnx"] = export_to_onnx(
            CorrectionStep(motion), "now", beliefs=estimates, sightings=detections
        )


def _sample_active_segments(
    clips: list[Blob], step_seconds: float, max_steps: int, seed: int
) -> list[list[ResampledFrame]]:
    """Sample about `max_steps` steps, weighted by motion, since most footage may be static."""
    starts: list[tuple[Blob, int]] = []
    weights: list[float] = []
    for blob in clips:
        sample = load_frame_sample(blob)
        frame_pairs = sample["window"][:, -2:, ::2, ::2].astype(np.int16)
        # The cap gives an illumination change no more weight than a person.
        motion = np.minimum((np.abs(frame_pairs[:, 1] - frame_pairs[:, 0]) > 12).mean((1, 2)), 0.05)
        _, first_indices, segment_indices = np.unique(
            sample["seconds"] // (SEGMENT_STEPS * step_seconds), True, True
        )
        starts += [(blob, int(frame_number)) for frame_number in sample["frame"][first_indices]]
        weights += (np.bincount(segment_indices, motion) ** 2 + 1e-9).tolist()
    order = np.argsort(np.random.default_rng(seed).exponential(size=len(weights)) / weights)
    segments: list[list[ResampledFrame]] = []
    for blob, frame_number in (starts[index] for index in order):
        if (remaining_steps := max_steps - sum(map(len, segments))) > 0:
            frames = resample_frames(Clip(blob), step_seconds, frame_number)
            segments.append(list(islice(frames, min(SEGMENT_STEPS, max(remaining_steps, 60)))))
    return segments


def _select_backgrounds(segments: list[list[ResampledFrame]]) -> list[np.ndarray]:
    """Return the overall median, and the segment medians that differ from all selected so far."""
    medians = [
        compute_median_image([frame.image for frame in segment if frame.image is not None])
        for segment in segments
    ]
    backgrounds = [compute_median_image(medians)]
    for image in medians:
        foreground_fraction = BackgroundModel(backgrounds).segment_image(image).foreground.mean()
        if foreground_fraction > 0.02 and len(backgrounds) < _MAX_BACKGROUNDS:
            backgrounds.append(image)
    return backgrounds
