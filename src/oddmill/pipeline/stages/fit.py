"""Fit: train each candidate, and store its scores on held-out rows and synthetic anomalies."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from oddmill.errors import TrainingError
from oddmill.executor import partition_results
from oddmill.io.files import read_json, recreate_directory, write_json
from oddmill.pipeline.stages.pretrain import FoldWeights, get_loss_metrics, read_encoders
from oddmill.pipeline.tasks import ParamsAndMetrics, TrackedTasks
from oddmill.progress import track_progress
from oddmill.project.context import Project
from oddmill.project.paths import TRIALS_DIRECTORY
from oddmill.training.candidates import Candidate
from oddmill.training.leaderboard import EvaluationSet
from oddmill.training.model_search import Trial
from oddmill.training.search_spec import SearchSpec

logger = logging.getLogger("oddmill")


@dataclass(frozen=True)
class _TrialInput:
    """A candidate, with the weights or the failure message of each pretrained encoder in it."""

    candidate: Candidate
    encoder_weights: dict[str, FoldWeights]
    encoder_failures: dict[str, str]


def fit(project: Project, tasks: TrackedTasks, search_spec: SearchSpec) -> None:
    """Run one trial per candidate. A failed trial is stored, and does not stop the others."""
    directory = recreate_directory(project.root / TRIALS_DIRECTORY)
    search = search_spec.search
    encoder_report, weights = read_encoders(project, search)
    evaluation_set = EvaluationSet(search)

    def build_trial_input(candidate: Candidate) -> _TrialInput:
        names = [name for name in candidate.encoder_names if name in encoder_report]
        return _TrialInput(
            candidate,
            {name: weights[name] for name in names if name in weights},
            {name: encoder_report[name]["failure"] for name in names if name not in weights},
        )

    def describe_trial(name: str, output: tuple[Trial, dict[str, Any]]) -> ParamsAndMetrics:
        trial, params = output
        metrics = evaluation_set.evaluate_trial(name, trial).get_metrics()
        points = [(metric, value, 0) for metric, value in metrics.items()]
        return params, points + (get_loss_metrics(trial.history) if trial.history else [])

    suffix = ", cross-fitted" if search.split_plan.calibration_indices is None else ""
    logger.info(f"fit: {len(search.candidates)} candidates{suffix}")
    inputs = {candidate.name: build_trial_input(candidate) for candidate in search.candidates}
    results = tasks.train_all("candidate", _run_trial, search_spec, inputs.items(), describe_trial)
    outputs, failures = partition_results(track_progress(results, total=len(inputs)))
    trials = {name: trial for name, (trial, _) in outputs.items()}
    np.savez(
        directory / "scores.npz",
        rows=[trial.held_out_scores for trial in trials.values()],
        probes=[trial.synthetic_scores for trial in trials.values()],
    )
    write_json(directory / "trials.json", {"names": list(trials), "failures": failures})


def read_trials(project: Project) -> tuple[dict[str, Trial], dict[str, str]]:
    """Return the successful trials and the failure messages, by candidate name."""
    directory = project.root / TRIALS_DIRECTORY
    report = read_json(directory / "trials.json")
    with np.load(directory / "scores.npz") as archive:
        trials = map(Trial, archive["rows"], archive["probes"], strict=False)
        return dict(zip(report["names"], trials, strict=True)), report["failures"]


def _run_trial(search_spec: SearchSpec, trial_input: _TrialInput) -> tuple[Trial, dict[str, Any]]:
    """Return the trial and the hyperparameters of the candidate's detectors."""
    search = search_spec.search
    if trial_input.encoder_failures:
        name, message = next(iter(trial_input.encoder_failures.items()))
        raise TrainingError(
            f"its encoder {name} is disqualified: {message}", code="encoder_disqualified"
        )
    for name, fold_weights in trial_input.encoder_weights.items():
        search.restore_encoder(name, fold_weights)
    trial = search.run_trial(trial_input.candidate)
    params: dict[str, Any] = {}
    for member, weight in trial_input.candidate.members:
        member_params = search.trainers[0].detectors[member].get_params()
        member_params |= {"weight": weight, "encoder": member.encoder}
        params |= {
            f"{member.detector}.{key}": value
            for key, value in member_params.items()
            if value is not None
        }
    return trial, params
