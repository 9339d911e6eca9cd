"""The base trainer of modalities whose model inputs are built one batch at a time."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from oddmill.detectors.weighted_sum import compute_weighted_sum
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.features import FeatureTransformer
from oddmill.training.candidates import Candidate, EnsembleMember, WeightedMembers
from oddmill.training.ensemble import MemberPipeline, WeightedEnsemble
from oddmill.training.lazy_array import LazyArray
from oddmill.training.onnx_export import export_to_onnx
from oddmill.training.trainer import Trainer


@dataclass(frozen=True)
class ScoreCache:
    """Rows to score, with the scores of each member that has been applied to them."""

    feature_batch: FeatureBatch
    scores: dict[EnsembleMember, np.ndarray] = field(default_factory=dict)


class BatchedTrainer(Trainer):
    """Builds the inputs of `batch_size` rows at a time. A subclass defines `input_builder`."""

    batch_size: ClassVar[int]

    @cached_property
    def features(self) -> FeatureTransformer:
        """The manifest's transformer, which is empty for data without feature columns."""
        return FeatureTransformer(scalings={}, blanks=[], cycles={}, categories={})

    @property
    @abstractmethod
    def input_builder(self) -> InputBuilder:
        """The function that builds the model inputs of a batch."""

    def build_inputs(self, batch: FeatureBatch) -> ScoreCache:
        return ScoreCache(batch)

    def make_scoring_function(self, candidate: Candidate) -> Callable[[ScoreCache], np.ndarray]:
        members = self.get_members(candidate)
        pipelines = {member: self.get_member_pipeline(member) for member, _ in members}

        def compute_scores(cache: ScoreCache) -> np.ndarray:
            if not len(cache.feature_batch):
                return np.empty(0, np.float32)
            for member in pipelines.keys() - cache.scores.keys():
                cache.scores[member] = np.asarray(
                    self.apply_pipeline(pipelines[member], cache.feature_batch)
                )
            terms = ((cache.scores[member], weight) for member, weight in members)
            # The sum of one term is the cached array itself.
            return compute_weighted_sum(terms).copy()

        return compute_scores

    def export_candidate(self, candidate: Candidate) -> tuple[dict[str, Any], dict[str, bytes]]:
        ensemble = WeightedEnsemble(
            [
                (self.get_member_pipeline(member), weight)
                for member, weight in self.get_members(candidate)
            ]
        )
        example_batch = self.sample.feature_batch.take(slice(2))
        example_inputs = {
            name: torch.from_numpy(self.input_builder(example_batch, name))
            for name in ensemble.input_names
        }
        graphs = {
            "score": export_to_onnx(
                ensemble, list(ensemble(*example_inputs.values())), False, **example_inputs
            )
        }
        if self.backbone_graph and "patches" in ensemble.input_names:
            graphs["backbone"] = self.backbone_graph
        return {"features": self.features}, graphs

    def get_members(self, candidate: Candidate) -> WeightedMembers:
        """Return the members whose weighted scores make up the score of `candidate`."""
        return candidate.members

    def select_training_indices(
        self, estimator: Any, pipeline: MemberPipeline, mask: np.ndarray
    ) -> np.ndarray:
        """Return the indices of the rows in `mask` that `estimator` is fitted to."""
        return self.sample.sample_indices(mask, estimator.max_training_rows or len(mask))

    def _fit_estimator(
        self, estimator: Any, pipeline: MemberPipeline, mask: np.ndarray, **fit_parameters: Any
    ) -> None:
        indices = self.select_training_indices(estimator, pipeline, mask)
        is_anomalous = self.sample.is_anomalous
        x = self.apply_pipeline(pipeline, self.sample.feature_batch.take(indices))
        estimator.fit(
            x if estimator.accepts_lazy_input else np.asarray(x),
            is_anomalous[indices],
            **fit_parameters,
        )

    def apply_pipeline(self, pipeline: MemberPipeline, batch: FeatureBatch) -> LazyArray:
        """Return the output of `pipeline` for `batch`: of several outputs, only the score."""

        @torch.no_grad()
        def compute_output(chunk: FeatureBatch) -> np.ndarray:
            output = pipeline(torch.from_numpy(self.input_builder(chunk, pipeline.input_name)))
            return (output["score"] if isinstance(output, dict) else output).numpy()

        return LazyArray(batch, compute_output, self.batch_size)


class InputBuilder(Protocol):
    def __call__(self, values: FeatureBatch, name: str) -> np.ndarray:
        """Return the model input `name`, with one entry per row on its first axis."""
