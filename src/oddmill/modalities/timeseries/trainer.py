"""The trainer for time series, whose input is each row's window."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oddmill.encoders.scaling import OutOfRangePenalty
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.features import FeatureTransformer
from oddmill.inference.manifest import SequenceMetadata
from oddmill.inference.streams import get_times
from oddmill.modalities.timeseries.estimators.next_step import INTERVAL_COVERAGE
from oddmill.modalities.timeseries.inputs import WindowInputBuilder
from oddmill.training.batched_trainer import BatchedTrainer
from oddmill.training.candidates import Candidate, EnsembleMember, WeightedMembers
from oddmill.training.ensemble import MemberPipeline
from oddmill.training.onnx_export import export_to_onnx
from oddmill.training.trainer import check_not_constant

_FORECASTER = EnsembleMember("next-step")
_OUT_OF_RANGE = EnsembleMember("out of range")
_MAX_BASELINE_CANDIDATES = 256
_MAX_RESIDUAL_ROWS = 2_000


class TimeSeriesTrainer(BatchedTrainer):
    """Fits candidates to windows, and exports a forecast graph with each of them."""

    default_encoder = "window"
    batch_size = 256

    @cached_property
    def features(self) -> FeatureTransformer:
        return FeatureTransformer.fit(
            self.sample.feature_batch.take(~self.sample.is_anomalous).drop_ordering_columns()
        )

    @cached_property
    def input_builder(self) -> WindowInputBuilder:
        return WindowInputBuilder(self.features, self.sample.feature_batch.source_refs.stream.step)

    def check_training_rows(self) -> None:
        check_not_constant(
            self.features.transform(self.sample.feature_batch.drop_ordering_columns())
        )

    def estimate_costs(self, candidate: Candidate, width: int = 0) -> dict[object, float]:
        return super().estimate_costs(candidate, len(self.features.source_columns))

    def export_candidate(self, candidate: Candidate) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Add the SRNN with weight 0 if absent, since it provides uncertainty and forecasts."""
        extra_members = () if _FORECASTER in dict(candidate.members) else ((_FORECASTER, 0.0),)
        fields, graphs = super().export_candidate(
            Candidate(candidate.name, candidate.members + extra_members)
        )
        stride = math.ceil(len(self.sample) / _MAX_BASELINE_CANDIDATES)
        rows = self.sample.feature_batch.take(np.flatnonzero(~self.sample.is_anomalous)[::stride])
        x = self.input_builder(rows, "x")
        srnn = self.detectors[_FORECASTER]
        module = _ParallelModules(srnn.forecast_, srnn.likelihood_).eval()
        graphs["forecast"] = export_to_onnx(
            module, ["forecast", "log_likelihood"], x=torch.tensor(x[:2])
        )
        scores = self.make_scoring_function(candidate)(self.build_inputs(rows))
        # The baseline for explanations has the least padding, and then a low score.
        padding_counts = (x[..., -1] < 0).sum(1)
        order = np.lexsort([np.abs(scores - np.quantile(scores, 0.2)), padding_counts])
        sequence = SequenceMetadata(
            step=self.input_builder.step,
            baseline_window=x[order[0]].round(5).tolist(),
            forecast_columns=srnn.forecast_columns_,
        )
        return fields | {"sequence": sequence}, graphs

    def calibrate_fields(
        self, fields: dict[str, Any], calibration_batches: list[tuple[Any, FeatureBatch]]
    ) -> dict[str, Any]:
        """Widen the forecast intervals to their nominal coverage on the `calibration_batches` rows.

        The network is overconfident on rows that it was not trained on.
        """
        residuals = np.concatenate(
            [trainer.compute_interval_residuals(rows) for trainer, rows in calibration_batches]
        )
        scale = max(float(np.quantile(residuals, INTERVAL_COVERAGE)), 1) if len(residuals) else 1
        return fields | {
            "sequence": fields["sequence"].model_copy(update={"interval_scale": round(scale, 4)})
        }

    def compute_interval_residuals(self, rows: FeatureBatch) -> np.ndarray:
        """Return each observed value's distance from its interval's midpoint, in half-widths."""
        self.get_member_pipeline(_FORECASTER)
        srnn = self.detectors[_FORECASTER]
        rows = rows.take(slice(None, None, math.ceil(len(rows) / _MAX_RESIDUAL_ROWS)))
        x = self.input_builder(rows, "x")
        numbers = rows.drop_ordering_columns().numeric_values
        forecast = srnn.forecast(x)
        columns = [column for column in srnn.forecast_columns_ if column < numbers.shape[1]]
        low = forecast.low[:, columns]
        high = forecast.high[:, columns]
        residuals = np.abs(2 * x[:, -1, columns] - low - high) / (high - low).clip(1e-12)
        return residuals[~np.isnan(numbers[:, columns])]

    def get_members(self, candidate: Candidate) -> WeightedMembers:
        """Add a range penalty on window features, since raw drifting columns exceed any range."""
        return (*candidate.members, (_OUT_OF_RANGE, 1.0))

    def fit_member(self, member: EnsembleMember) -> MemberPipeline:
        if member != _OUT_OF_RANGE:
            return super().fit_member(member)
        pipeline = self.build_encoder_pipeline(None)
        normal_rows = self.sample.feature_batch.take(~self.sample.is_anomalous)
        embeddings = np.asarray(self.apply_pipeline(pipeline, normal_rows))
        return pipeline.with_module(OutOfRangePenalty(torch.from_numpy(embeddings)))

    def select_training_indices(
        self, estimator: Any, pipeline: MemberPipeline, mask: np.ndarray
    ) -> np.ndarray:
        """Return indices in time order. Ties between windows are broken by hash, not by series."""
        indices = super().select_training_indices(estimator, pipeline, mask)
        if not len(pipeline):
            indices = indices[np.argsort(self.sample.sample_hashes[indices])]
        return indices[np.argsort(get_times(self.sample.feature_batch)[indices], kind="stable")]


class _ParallelModules(nn.Module):
    """Applies several modules to one input, so that they are exported as one graph."""

    def __init__(self, *parts: nn.Module) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(part(x) for part in self.parts)
