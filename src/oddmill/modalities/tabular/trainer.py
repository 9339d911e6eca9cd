"""The trainer for tables, whose feature matrix is held in memory."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from oddmill.detectors.base import Detector
from oddmill.detectors.weighted_sum import WeightedSum
from oddmill.encoders.estimator import run_in_chunks
from oddmill.encoders.scaling import OutOfRangePenalty
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.features import FeatureTransformer
from oddmill.inference.scorer import LABEL_FREE_SCORE
from oddmill.modalities.tabular.candidates import (
    LABEL_AWARE_MEMBERS,
    LABEL_FREE_MEMBERS,
    LABELED_TREES,
)
from oddmill.modalities.tabular.contamination import ContaminationMasks
from oddmill.modalities.tabular.label_aware_ensemble import DualScoreModule, LabelAwareEnsemble
from oddmill.modalities.tabular.neighbors import export_neighbors_graph
from oddmill.modalities.tabular.pattern_floor import PatternFloor
from oddmill.modalities.tabular.recurring_patterns import describe_pattern
from oddmill.settings import Settings
from oddmill.training.candidates import (
    DEFAULT_CANDIDATE,
    Candidate,
    EnsembleMember,
    WeightedMembers,
)
from oddmill.training.ensemble import MemberPipeline
from oddmill.training.onnx_export import export_to_onnx
from oddmill.training.report import RecurringPattern
from oddmill.training.splits import Sample
from oddmill.training.trainer import Trainer, check_not_constant


class TabularTrainer(Trainer):
    """Fits every member to the feature matrix of `sample`, or to an encoder's embeddings of it."""

    def __init__(self, sample: Sample, settings: Settings, backbone_graph: None = None) -> None:
        super().__init__(sample, settings)
        self.features = FeatureTransformer.fit(sample.feature_batch.take(~sample.is_anomalous))
        self.feature_matrix = self.features.transform(sample.feature_batch)
        self._masks = ContaminationMasks(self.feature_matrix, sample, settings)
        self._ensembles: dict[Candidate, nn.Module] = {}

    def check_training_rows(self) -> None:
        check_not_constant(self.feature_matrix)

    def build_inputs(self, batch: FeatureBatch) -> np.ndarray:
        return self.features.transform(batch)

    def estimate_costs(self, candidate: Candidate, width: int = 0) -> dict[object, float]:
        return super().estimate_costs(candidate, self.feature_matrix.shape[1])

    def export_candidate(self, candidate: Candidate) -> tuple[dict[str, Any], dict[str, bytes]]:
        module = self.build_module(candidate)
        outputs = ["score"]
        if isinstance(ensemble := self._build_ensemble(candidate), LabelAwareEnsemble):
            module = DualScoreModule(ensemble, self._out_of_range).eval()
            outputs.append(LABEL_FREE_SCORE)
        return {"features": self.features}, {
            "score": export_to_onnx(module, outputs, x=torch.from_numpy(self.feature_matrix[:3])),
            "peers": export_neighbors_graph(
                self.sample.feature_batch.take(self._masks.is_trusted), self.features
            ),
        }

    @cached_property
    def contamination_mask(self) -> np.ndarray:
        return self._masks.is_contaminated

    def describe_patterns(self) -> list[RecurringPattern]:
        return [
            describe_pattern(group, self.sample, self.features) for group in self._masks.patterns
        ]

    def compute_anomaly_votes(self, batch: FeatureBatch) -> np.ndarray | None:
        if not self.sample.is_anomalous.any():
            return None
        self.get_member_pipeline(LABELED_TREES)
        return self.detectors[LABELED_TREES].compute_votes(self.build_inputs(batch))

    def build_module(self, candidate: Candidate) -> nn.Module:
        """Fit `candidate`, and return its module, including the out-of-range term."""
        return WeightedSum([self._build_ensemble(candidate), self._out_of_range], [1.0, 1.0]).eval()

    def _build_ensemble(self, candidate: Candidate) -> nn.Module:
        if candidate.parts:
            parts = list(map(self._build_ensemble, candidate.parts))
            return WeightedSum(parts, [1 / len(parts)] * len(parts))
        if candidate.name != DEFAULT_CANDIDATE:
            return self._sum_members(candidate.members)
        if candidate not in self._ensembles:
            self._ensembles[candidate] = self._build_default_ensemble(dict(candidate.members))
        return self._ensembles[candidate]

    def _build_default_ensemble(self, weights: dict[EnsembleMember, float]) -> nn.Module:
        x = torch.from_numpy(self.feature_matrix[~self.sample.is_anomalous])
        label_free = self._sum_members(LABEL_FREE_MEMBERS)
        if self._masks.patterns:
            majority = self.feature_matrix[self._masks.is_trusted & ~self._masks.is_recurring]
            label_free = PatternFloor(label_free, majority, x, self.settings.seed)
        if LABELED_TREES not in weights:
            return label_free
        member, weight = LABEL_FREE_MEMBERS[0]
        label_aware = self._sum_members(LABEL_AWARE_MEMBERS)
        return LabelAwareEnsemble(label_aware, label_free, weights[member] / weight, x)

    def _sum_members(self, members: WeightedMembers) -> nn.Module:
        pipelines = [self.get_member_pipeline(member) for member, _ in members]
        modules = [pipeline if len(pipeline) > 1 else pipeline[0] for pipeline in pipelines]
        return WeightedSum(modules, [weight for _, weight in members]).eval()

    def make_scoring_function(self, candidate: Candidate) -> Callable[[np.ndarray], np.ndarray]:
        module = self.build_module(candidate)
        return lambda x: (
            run_in_chunks(module, torch.from_numpy(x)).numpy() if len(x) else np.empty(0, x.dtype)
        )

    @cached_property
    def _out_of_range(self) -> nn.Module:
        """One penalty for all members. It reads the raw features, since an encoder may saturate.

        If there are labelled anomalies, the range includes the rows in the contamination mask.
        """
        is_anomalous = self.sample.is_anomalous
        return OutOfRangePenalty(
            torch.from_numpy(
                self.feature_matrix[~is_anomalous if is_anomalous.any() else self._masks.is_trusted]
            )
        )

    def _fit_estimator(
        self, estimator: Any, pipeline: MemberPipeline, mask: np.ndarray, **fit_parameters: Any
    ) -> None:
        mask = mask & ~self._masks.is_excluded
        x = self.feature_matrix[mask]
        if len(pipeline):
            x = run_in_chunks(pipeline, torch.from_numpy(x)).numpy()
        elif isinstance(estimator, Detector):
            fit_parameters["column_weights"] = self.features.column_weights
        estimator.fit(x, self.sample.is_anomalous[mask], **fit_parameters)
