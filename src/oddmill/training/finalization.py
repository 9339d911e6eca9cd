"""Selects the best candidate, refits it on all training rows, exports it and calibrates it."""

import math

import numpy as np

from oddmill.errors import TrainingError
from oddmill.executor import LocalExecutor, partition_results
from oddmill.inference.calibration import Calibration
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.manifest import Manifest
from oddmill.inference.scorer import Scorer
from oddmill.io.files import hash_bytes
from oddmill.progress import track_progress
from oddmill.training.calibration_drift import estimate_score_increase
from oddmill.training.calibration_outliers import CalibrationRows, find_calibration_outliers
from oddmill.training.candidates import Candidate
from oddmill.training.leaderboard import add_blended_trials, rank_candidates
from oddmill.training.metrics import ClassScores, compute_auroc
from oddmill.training.model_search import ModelSearch, Trial, single_threaded_training
from oddmill.training.report import Evaluation, UserTestResult
from oddmill.training.splits import Sample
from oddmill.training.trainer import Trainer
from oddmill.training.unseen_types import evaluate_unseen_types


def train_scorer(search: ModelSearch) -> tuple[Scorer, Evaluation]:
    """Run every trial of `search` in this process, without tracking, and finalize the winner."""
    search.precompute_inputs()
    inputs = ((candidate.name, candidate) for candidate in track_progress(search.candidates))
    return finalize_model(
        search, *partition_results(LocalExecutor().train_all(ModelSearch.run_trial, search, inputs))
    )


def finalize_model(
    search: ModelSearch, trials: dict[str, Trial], failures: dict[str, str]
) -> tuple[Scorer, Evaluation]:
    """Build the scorer of the best candidate. If its refit or export fails, try the next best.

    Args:
        search: The search that ran the trials.
        trials: The successful trials, by candidate name.
        failures: The error messages of the other candidates, by name.

    Raises:
        TrainingError: Every candidate failed.
    """
    train_indices = search.split_plan.final_train_indices
    reuses_first_fold = train_indices is search.split_plan.folds[0][0]
    trainer = search.trainers[0] if reuses_first_fold else search.create_trainer(train_indices)
    trials = dict(add_blended_trials(trials))
    failures = dict(failures)
    while trials:
        leaderboard = rank_candidates(search, trials, failures)
        try:
            with single_threaded_training():
                scorer, export_gap = _build_scorer(
                    search,
                    trainer,
                    search.get_candidate(leaderboard.winner),
                    trials[leaderboard.winner],
                )
        except TrainingError as error:
            failures[leaderboard.winner] = str(error)
            del trials[leaderboard.winner]
            continue
        return scorer, Evaluation(
            leaderboard=leaderboard,
            trained_rows=len(trainer.sample),
            known_anomalies=int(trainer.sample.is_anomalous.sum()),
            trimmed_rows=int(trainer.contamination_mask.sum()),
            borrowed_keys=[
                str(key) for key in search.sample.keys[search.split_plan.reassigned_to_train]
            ],
            export_gap=export_gap,
            hidden_types=evaluate_unseen_types(search)
            if search.settings.training.hide_types
            else [],
            backbone=search.backbone,
            notes=search.notes,
            test=_evaluate_test_set(scorer, search.test_set),
            patterns=trainer.describe_patterns(),
        )
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in failures.items())
    raise TrainingError(f"every candidate failed:{reasons}", code="all_candidates_failed")


def _build_scorer(
    search: ModelSearch, trainer: Trainer, candidate: Candidate, trial: Trial
) -> tuple[Scorer, float]:
    """Export and calibrate `candidate`. Return its scorer and its export gap."""
    fields, graphs = trainer.export_candidate(candidate)
    calibration_batches = _get_calibration_batches(search, trainer)
    manifest = Manifest(
        candidate=candidate.name,
        table=search.schema,
        graphs={name: hash_bytes(graph) for name, graph in graphs.items()},
        false_alarm_rate=search.settings.false_alarm_rate,
        calibration=Calibration(scores=[]),
        backbone=search.backbone if "backbone" in graphs else None,
        **trainer.calibrate_fields(fields, calibration_batches),
    )
    uncalibrated = Scorer.from_manifest(manifest, graphs)
    export_gap = _measure_export_gap(search, trainer, candidate, uncalibrated)
    calibration = _fit_calibration(search, trial, uncalibrated, calibration_batches)
    manifest = manifest.model_copy(update={"calibration": calibration})
    return Scorer.from_manifest(manifest, graphs), export_gap


def _get_calibration_batches(
    search: ModelSearch, final_trainer: Trainer
) -> list[tuple[Trainer, FeatureBatch]]:
    """Return batches of normal rows, each with a trainer that was not fitted to it."""
    plan = search.split_plan
    if plan.calibration_indices is None:
        pairs = list(zip(search.trainers, (indices for _, indices in plan.folds), strict=True))
    else:
        pairs = [(final_trainer, plan.calibration_indices)]
    return [
        (trainer, search.sample.feature_batch.take(indices[~search.sample.is_anomalous[indices]]))
        for trainer, indices in pairs
    ]


def _measure_export_gap(
    search: ModelSearch, trainer: Trainer, candidate: Candidate, scorer: Scorer
) -> float:
    """Return the 90th percentile of the relative difference between ONNX and torch scores."""
    # Training rows are unsuitable: whether a neighbour search skips them depends on rounding.
    batch = search.synthetic_anomalies[0].feature_batch
    if not len(batch):
        batch = search.held_out.feature_batch
    stride = math.ceil(len(batch) / (search.traits.max_selection_rows // 4))
    batch = batch.take(slice(None, None, stride))
    expected = trainer.make_scoring_function(candidate)(trainer.build_inputs(batch))
    differences = np.abs(scorer.score_batch(batch) - expected) / (1 + np.abs(expected))
    # Not the maximum: rounding decides for a row on a tree's threshold or with tied neighbours.
    export_gap = float(np.quantile(differences, 0.9))
    if not np.isfinite(export_gap):
        raise TrainingError("the exported scores are not finite", code="non_finite_scores")
    return export_gap


def _fit_calibration(
    search: ModelSearch,
    trial: Trial,
    scorer: Scorer,
    calibration_batches: list[tuple[Trainer, FeatureBatch]],
) -> Calibration:
    """Return the scores of normal rows, without likely anomalies and corrected for drift."""
    calibration_indices = search.split_plan.calibration_indices
    if calibration_indices is None:
        rows = search.held_out.take(~search.held_out.is_anomalous)
        scores = trial.held_out_scores[~search.held_out.is_anomalous]
    else:
        rows = search.sample.take(calibration_indices)
        scores = scorer.score_batch(rows.feature_batch)
    scores = scores.astype(float).round(6)
    votes = [trainer.compute_anomaly_votes(batch) for trainer, batch in calibration_batches]
    is_outlier = find_calibration_outliers(
        CalibrationRows(
            scores,
            rows.keys,
            is_trusted=rows.is_known_normal | search.settings.assume_clean,
            sampled_share=len(rows) / len(search.sample),
            has_labels=search.known_anomaly_count > 0,
            has_random_labels=bool(
                (search.sample.is_anomalous & ~search.sample.is_model_selected).any()
            ),
            anomaly_votes=None if any(part is None for part in votes) else np.concatenate(votes),
        )
    )
    if search.schema.traits.dependence == 1:
        # If few rows are labelled, most are former alarms and do not represent their batch.
        is_sample = ~is_outlier & (~rows.is_known_normal | (rows.is_known_normal.mean() > 0.5))
        increase = estimate_score_increase(scores[is_sample], rows.batch_indices[is_sample])
        scores += round(increase, 6)
    return Calibration(
        scores=np.sort(scores[~is_outlier]).tolist(),
        removed=np.sort(scores[is_outlier]).tolist(),
        method="cross-fit" if calibration_indices is None else "held-out",
    )


def _evaluate_test_set(scorer: Scorer, rows: Sample) -> UserTestResult | None:
    """Return the AUROC on `rows`, or None unless they contain both classes."""
    is_anomalous = rows.is_anomalous
    is_normal = rows.is_known_normal
    if not (is_anomalous.any() and is_normal.any()):
        return None
    scores = scorer.score_batch(rows.feature_batch)
    return UserTestResult(
        auroc=compute_auroc(ClassScores(scores[is_normal], scores[is_anomalous])),
        normal=int(is_normal.sum()),
        anomalous=int(is_anomalous.sum()),
    )
