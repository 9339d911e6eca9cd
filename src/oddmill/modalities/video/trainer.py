"""The trainer for video, whose input is the window of each frame."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from oddmill.errors import SettingsError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.modalities.video.adaptive import (
    PLAN_OUTPUT_NAMES,
    apply_sampling_levels,
    subsample_frames,
)
from oddmill.modalities.video.contamination import detect_video_contamination
from oddmill.modalities.video.estimators.sampling_policy import SamplingPolicy
from oddmill.modalities.video.inputs import load_frame_windows
from oddmill.modalities.video.tracking.training import SceneTraining
from oddmill.settings import Settings
from oddmill.training.batched_trainer import BatchedTrainer, InputBuilder
from oddmill.training.candidates import Candidate, EnsembleMember
from oddmill.training.ensemble import MemberPipeline
from oddmill.training.lazy_array import LazyArray
from oddmill.training.onnx_export import export_to_onnx
from oddmill.training.splits import Sample

_PREDICTOR_ENCODER = "next-frame"
_POLICY_ENCODER = "scout"
_FULL_RESOLUTION_INPUT = SamplingPolicy.input_name
_FALLBACK_MAP_MEMBER = EnsembleMember("scene-memory")


class VideoTrainer(BatchedTrainer):
    default_encoder = "thumbnail"
    batch_size = 256
    # The encoder dominates the training cost, and is too small to memorize frames.
    shares_encoders = True

    @classmethod
    def create_auxiliary_training(cls, sample: Sample, settings: Settings) -> SceneTraining | None:
        return SceneTraining.from_sample(sample, settings) if settings.video.scenes else None

    @property
    def input_encoder_names(self) -> tuple[str, ...]:
        return (_POLICY_ENCODER,) if self.settings.video.adaptive else ()

    @property
    def input_builder(self) -> InputBuilder:
        return self._build_input

    def _build_input(self, values: FeatureBatch, name: str) -> np.ndarray:
        """Load windows, with the adaptive sampling that the scorer will apply, if enabled."""
        windows = load_frame_windows(values)
        if name == _FULL_RESOLUTION_INPUT or not self.input_encoder_names:
            return windows
        return apply_sampling_levels(
            windows, self.encoders[_POLICY_ENCODER].compute_plan(windows).levels
        )

    def apply_pipeline(self, pipeline: MemberPipeline, values: FeatureBatch) -> LazyArray:
        if self.input_encoder_names and pipeline.input_name != _FULL_RESOLUTION_INPUT:
            self.get_fitted_encoder(_POLICY_ENCODER)
        return super().apply_pipeline(pipeline, values)

    def build_encoder_pipeline(
        self, name: str | None, input_type: str = "embeddings"
    ) -> MemberPipeline:
        if name == _POLICY_ENCODER:
            raise SettingsError(
                "training.candidates: scout produces no embeddings. Set video.adaptive to use it.",
                code="invalid_setting",
            )
        return super().build_encoder_pipeline(name, input_type)

    @cached_property
    def contamination_mask(self) -> np.ndarray:
        mask = np.zeros(len(self.sample), bool)
        is_normal = ~self.sample.is_anomalous
        if not self.settings.assume_clean:
            rows = self.sample.take(is_normal)
            mask[is_normal] = detect_video_contamination(
                load_frame_windows(rows.feature_batch),
                rows.keys,
                ~rows.is_known_normal,
                self.settings.seed,
            )
        return mask

    def export_candidate(self, candidate: Candidate) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Export the maps as a separate graph, so that plain scoring does not compute them."""
        fields, graphs = super().export_candidate(candidate)
        map_members = [
            member
            for member, _ in candidate.members
            if self.detectors[member].has_anomaly_map and not member.min_quantile
        ]
        if not map_members:
            self.get_member_pipeline(_FALLBACK_MAP_MEMBER)
        maps = [self.detectors[member].map_ for member in map_members or [_FALLBACK_MAP_MEMBER]]
        example_batch = self.sample.feature_batch.take(slice(2))
        if self.input_encoder_names:
            subsampled_frames = torch.from_numpy(
                subsample_frames(load_frame_windows(example_batch))
            )
            graphs[_POLICY_ENCODER] = export_to_onnx(
                self.get_fitted_encoder(_POLICY_ENCODER).module_,
                list(PLAN_OUTPUT_NAMES),
                glances=subsampled_frames,
            )
        example_windows = torch.from_numpy(self._build_input(example_batch, "x"))
        output_names = ["heat", "surprise", "uncertainty", "embedding"]
        graphs["maps"] = export_to_onnx(
            _MapsModule(maps, self.get_fitted_encoder(_PREDICTOR_ENCODER)).eval(),
            output_names,
            x=example_windows,
        )
        return fields, graphs


class _MapsModule(nn.Module):
    """Outputs the mean anomaly map, prediction error, uncertainty and embedding."""

    def __init__(self, maps: list[nn.Module], predictor: Any) -> None:
        super().__init__()
        self.maps = nn.ModuleList(maps)
        self.others = nn.ModuleList(
            [predictor.surprise_, predictor.uncertainty_, predictor.module_]
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        maps = [module(x)[:, None] for module in self.maps]
        grid_shape = [
            int(side) for side in max((anomaly_map.shape[2:] for anomaly_map in maps), key=tuple)
        ]
        resized_maps = [
            functional.interpolate(anomaly_map, grid_shape, mode="bilinear") for anomaly_map in maps
        ]
        return torch.cat(resized_maps, 1).mean(1), *(module(x) for module in self.others)
