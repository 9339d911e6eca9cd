"""The model search, which splits the rows, selects the candidates and cross-validates them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from threadpoolctl import ThreadpoolController

from oddmill.dataset.rows import Split
from oddmill.encoders.training import LossHistory
from oddmill.errors import (
    BackboneUnavailableError,
    DataError,
    IntegrityError,
    SettingsError,
    TrainingError,
)
from oddmill.inference.manifest import BackboneMetadata
from oddmill.settings import Settings
from oddmill.training.auxiliary import AuxiliaryTraining
from oddmill.training.candidates import DEFAULT_CANDIDATE, Candidate, parse_candidate
from oddmill.training.methods import get_method_family
from oddmill.training.splits import Sample, split_sample
from oddmill.training.synthetic_anomalies import SyntheticAnomalies
from oddmill.training.trainer import Trainer, make_configured_method

_get_thread_pools = cache(ThreadpoolController)
_training_lock = threading.RLock()


@dataclass(frozen=True)
class Trial:
    """A candidate's scores on the held-out rows and the synthetic anomalies, in fold order."""

    held_out_scores: np.ndarray
    synthetic_scores: np.ndarray
    history: LossHistory | None = None


@dataclass(frozen=True)
class PretrainingResult:
    """An encoder's weights for each fold, with the history and rank of the first fold."""

    weights: list[dict[str, np.ndarray]]
    history: LossHistory
    effective_rank: float


@contextmanager
def single_threaded_training() -> Iterator[None]:
    """Limit the block to one thread, and convert unexpected exceptions to `TrainingError`.

    One thread makes results reproducible, and avoids spin-wait contention on a busy machine. A lock
    serialises concurrent callers, because the random generator and the exporter are process-wide.
    """
    with _training_lock:
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with _get_thread_pools().limit(limits=1):
                yield
        except DataError, IntegrityError, SettingsError, TrainingError:
            raise
        except Exception as error:
            raise TrainingError(f"{type(error).__name__}: {error}", code="method_error") from error
        finally:
            torch.set_num_threads(thread_count)


class ModelSearch:
    """The splits, trainers and candidates of one training on `rows`.

    Relative paths in `settings` are resolved against `base_directory`.

    Raises:
        DataError: The rows are too few, or constant.
        SettingsError: A candidate or a method's parameter is invalid.
    """

    def __init__(
        self, rows: pd.DataFrame, settings: Settings, base_directory: Path = Path()
    ) -> None:
        self.settings = settings
        self.schema = settings.data_schema
        self.modality = settings.modality
        self.traits = self.schema.traits
        self.sample = Sample.from_frame(rows, self.schema)
        self.split_plan = split_sample(self.sample, settings.training.max_rows, settings.seed)
        self._load_backbone(base_directory)
        self._shared_encoders: dict[str, Any] = {}
        self.trainers = [
            self.create_trainer(train_indices) for train_indices, _ in self.split_plan.folds
        ]
        self.trainers[0].check_training_rows()
        self.known_anomaly_count = min(
            int(trainer.sample.is_anomalous.sum()) for trainer in self.trainers
        )
        self.candidate_set = self.modality.get_default_candidates(
            self.known_anomaly_count, bool(self.backbone)
        )
        self.held_out = self.sample.take(
            np.concatenate([held_out_indices for _, held_out_indices in self.split_plan.folds])
        )
        self.candidates, self.skipped_candidates = self._select_candidates()

    def _load_backbone(self, base_directory: Path) -> None:
        self.backbone: BackboneMetadata | None = None
        self._backbone_graph: bytes | None = None
        self.notes: list[str] = []
        try:
            pretrained = self.modality.find_backbone(self.settings, base_directory)
        except BackboneUnavailableError as error:
            self.notes.append(f"Only encoders that need no download compete, since {error}.")
            return
        if pretrained:
            self.backbone = pretrained.metadata
            with single_threaded_training():
                self._backbone_graph = pretrained.export_onnx()

    def create_auxiliary_training(self) -> AuxiliaryTraining | None:
        """Return the training of the modality's auxiliary models, if it has any."""
        trainer_class = self.modality.get_trainer_class()
        return trainer_class.create_auxiliary_training(self.sample, self.settings)

    def create_trainer(self, indices: np.ndarray) -> Trainer:
        """Return a new trainer for the rows of `sample` at `indices`."""
        trainer_class = self.modality.get_trainer_class()
        trainer = trainer_class(self.sample.take(indices), self.settings, self._backbone_graph)
        if trainer.shares_encoders:
            trainer.encoders = self._shared_encoders
        return trainer

    @property
    def pretrained_encoder_names(self) -> list[str]:
        """The encoders that the pretrain stage must fit for `candidates`."""
        used_names = (name for candidate in self.candidates for name in candidate.encoder_names)
        names = dict.fromkeys([*self.trainers[0].input_encoder_names, *used_names])
        return [
            name
            for name in names
            if make_configured_method(self.settings, "encoders", name).is_pretrained
        ]

    @property
    def test_set(self) -> Sample:
        """A sample of the user's test set, which takes no part in training or selection."""
        is_test_row = self.sample.is_test_set & (self.sample.splits == Split.GATE)
        return self.sample.take(self.sample.sample_indices(is_test_row, self.traits.max_gate_rows))

    def get_candidate(self, name: str) -> Candidate:
        """Parse the candidate `name`, with this search's members for `default`."""
        return parse_candidate(name, self.candidate_set.default_members)

    def precompute_inputs(self) -> None:
        """Decode and embed, on all cores, the files that training would otherwise load serially."""
        index_arrays = [
            self.split_plan.final_train_indices,
            *(indices for fold in self.split_plan.folds for indices in fold),
        ]
        if self.split_plan.calibration_indices is not None:
            index_arrays.append(self.split_plan.calibration_indices)
        batch = self.sample.feature_batch.take(np.unique(np.concatenate(index_arrays)))
        self.trainers[0].precompute_inputs(
            [batch, *(anomalies.feature_batch for anomalies in self.synthetic_anomalies)],
            self.candidates,
        )

    @cached_property
    def synthetic_anomalies(self) -> list[SyntheticAnomalies]:
        """The synthetic anomalies of each fold. Their `source_indices` refer to `held_out`."""
        anomalies_by_fold: list[SyntheticAnomalies] = []
        offset = 0
        for fold_index, (_, held_out_indices) in enumerate(self.split_plan.folds):
            normal_indices = np.flatnonzero(~self.sample.is_anomalous[held_out_indices])
            count = self.traits.synthetic_count // len(self.trainers)
            anomalies = self.modality.make_synthetic_anomalies(
                self.sample.feature_batch.take(held_out_indices[normal_indices]),
                count,
                self.settings.seed + fold_index,
            )
            anomalies_by_fold.append(
                SyntheticAnomalies(
                    anomalies.feature_batch,
                    anomalies.families,
                    offset + normal_indices[anomalies.source_indices],
                )
            )
            offset += len(held_out_indices)
        return anomalies_by_fold

    @cached_property
    def _evaluation_inputs(self) -> list[tuple[Any, Any]]:
        """For each fold, the inputs of its held-out rows and of its synthetic anomalies."""
        return [
            (
                trainer.build_inputs(self.sample.feature_batch.take(held_out_indices)),
                trainer.build_inputs(anomalies.feature_batch),
            )
            for trainer, (_, held_out_indices), anomalies in zip(
                self.trainers, self.split_plan.folds, self.synthetic_anomalies, strict=True
            )
        ]

    def pretrain_encoder(self, name: str) -> PretrainingResult:
        """Fit the encoder `name` on every fold."""
        with single_threaded_training():
            encoders = [trainer.get_fitted_encoder(name) for trainer in self.trainers]
        return PretrainingResult(
            [encoder.get_weights() for encoder in encoders],
            encoders[0].history_,
            encoders[0].effective_rank_,
        )

    def restore_encoder(self, name: str, weights: list[dict[str, np.ndarray]]) -> None:
        """Load each fold's `weights` of the encoder `name`, unless it is already fitted."""
        for trainer, fold_weights in zip(self.trainers, weights, strict=True):
            if name not in trainer.encoders:
                trainer.encoders[name] = make_configured_method(
                    self.settings, "encoders", name
                ).load_weights(fold_weights)

    def run_trial(self, candidate: Candidate) -> Trial:
        """Fit `candidate` on every fold, and score the fold's evaluation rows.

        Raises:
            TrainingError: Fitting failed, or the scores are constant or not finite.
        """
        with single_threaded_training():
            fold_scores = [
                list(map(trainer.make_scoring_function(candidate), inputs))
                for trainer, inputs in zip(self.trainers, self._evaluation_inputs, strict=True)
            ]
        held_out_scores, synthetic_scores = (
            np.concatenate(scores) for scores in zip(*fold_scores, strict=True)
        )
        if not (np.isfinite(held_out_scores).all() and np.isfinite(synthetic_scores).all()):
            raise TrainingError("the scores are not finite", code="non_finite_scores")
        if np.ptp(np.concatenate([held_out_scores, synthetic_scores])) < 1e-6:
            raise TrainingError("every row has the same score", code="constant_scores")
        detector = self.trainers[0].detectors[candidate.members[0][0]]
        return Trial(held_out_scores, synthetic_scores, getattr(detector, "history_", None))

    def _select_candidates(self) -> tuple[list[Candidate], list[str]]:
        """Return the candidates to train, and the names of those that exceed `training.budget`.

        `training.candidates` overrides the modality's candidates and the budget. Costs are
        estimates and not timings, so that the selection is reproducible.
        """
        training = self.settings.training
        for name in training.methods:
            make_configured_method(
                self.settings, get_method_family(name, self.schema.modality), name
            )
        required_names = training.candidates or [
            DEFAULT_CANDIDATE,
            *self.candidate_set.required_alternatives,
        ]
        names = training.candidates or [*required_names, *self.candidate_set.alternatives]
        selected: list[Candidate] = []
        skipped: list[str] = []
        selected_costs: dict[object, float] = {}
        for candidate in dict.fromkeys(map(self.get_candidate, names)):
            costs = selected_costs | self.trainers[0].estimate_costs(candidate)
            shares_encoders = self.trainers[0].shares_encoders
            # Everything is fitted once per fold and once more, except a shared encoder.
            total_cost = sum(
                cost * (1 if shares_encoders and isinstance(part, str) else len(self.trainers) + 1)
                for part, cost in costs.items()
            )
            is_within_budget = total_cost <= training.budget
            if (
                is_within_budget
                or costs == selected_costs
                or training.candidates
                or candidate.name in required_names
            ):
                selected.append(candidate)
                selected_costs = costs
            else:
                skipped.append(candidate.name)
        return selected, skipped
