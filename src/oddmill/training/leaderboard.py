"""Ranks the candidates. An alternative replaces the default only if significantly better."""

from typing import TYPE_CHECKING

import numpy as np

from oddmill.training.candidates import DEFAULT_CANDIDATE
from oddmill.training.metrics import ClassScores, bootstrap_auroc_difference, compute_auroc
from oddmill.training.report import CandidateResult, Leaderboard
from oddmill.training.splits import MIN_EVALUATION_ANOMALIES

if TYPE_CHECKING:
    from oddmill.training.model_search import ModelSearch, Trial

# The best of many alternatives is biased upward, so the confidence level is high.
_CONFIDENCE = 0.99
# Synthetic anomalies only approximate real ones, so they require a far larger improvement.
_MIN_IMPROVEMENT = {"labels": 0.005, "probes": 0.05}
_MAX_SYNTHETIC_AUROC_LOSS = 0.05


class EvaluationSet:
    """The held-out normal rows of a search, and the anomalies that they are compared with.

    `basis` is "labels" if enough labelled anomalies are held out, and otherwise "probes", which
    means synthetic anomalies.
    """

    def __init__(self, search: ModelSearch) -> None:
        held_out = search.held_out
        self.is_normal = ~held_out.is_anomalous
        self.is_anomalous = held_out.is_anomalous
        self.families = np.concatenate(
            [anomalies.families for anomalies in search.synthetic_anomalies]
        )
        source_indices = np.concatenate(
            [anomalies.source_indices for anomalies in search.synthetic_anomalies]
        )
        self.bootstrap_groups = {
            "labels": ClassScores(held_out.keys[self.is_normal], held_out.keys[self.is_anomalous]),
            "probes": ClassScores(held_out.keys[self.is_normal], held_out.keys[source_indices]),
        }
        self.basis = "labels" if self.is_anomalous.sum() >= MIN_EVALUATION_ANOMALIES else "probes"

    def get_class_scores(self, trial: Trial) -> ClassScores:
        """Return the scores of `trial` on the normal rows and on the anomalies of `basis`."""
        anomalous_scores = (
            trial.held_out_scores[self.is_anomalous]
            if self.basis == "labels"
            else trial.synthetic_scores
        )
        return ClassScores(trial.held_out_scores[self.is_normal], anomalous_scores)

    def evaluate_trial(self, name: str, trial: Trial) -> CandidateResult:
        """Return the AUROC values of `trial`, as the leaderboard row `name`."""
        normal_scores = trial.held_out_scores[self.is_normal]
        family_aurocs = {
            str(family): compute_auroc(
                ClassScores(normal_scores, trial.synthetic_scores[self.families == family])
            )
            for family in np.unique(self.families)
        }
        return CandidateResult(
            name=name,
            labels=compute_auroc(self.get_class_scores(trial)) if self.basis == "labels" else None,
            probes=compute_auroc(ClassScores(normal_scores, trial.synthetic_scores))
            if family_aurocs
            else 0.5,
            families=family_aurocs,
        )


def add_blended_trials(trials: dict[str, Trial]) -> dict[str, Trial]:
    """Return `trials`, plus the default's mean with each alternative, which needs no training."""
    if DEFAULT_CANDIDATE not in trials:
        return trials
    default = trials[DEFAULT_CANDIDATE]
    return trials | {
        f"{DEFAULT_CANDIDATE} & {name}": type(trial)(
            (default.held_out_scores + trial.held_out_scores) / 2,
            (default.synthetic_scores + trial.synthetic_scores) / 2,
        )
        for name, trial in trials.items()
        if name != DEFAULT_CANDIDATE and "&" not in name
    }


def rank_candidates(
    search: ModelSearch, trials: dict[str, Trial], failures: dict[str, str]
) -> Leaderboard:
    """Return the leaderboard of `trials`, which must not be empty, with the winner selected."""
    evaluation_set = EvaluationSet(search)
    results = [evaluation_set.evaluate_trial(name, trial) for name, trial in trials.items()]
    results.sort(key=lambda result: -(result.probes if result.labels is None else result.labels))
    winner = results[0].name
    reason = f"it has the highest AUROC on {evaluation_set.basis}"
    if DEFAULT_CANDIDATE in trials:
        winner, reason = _select_winner(search, evaluation_set, results, trials)
    return Leaderboard(
        basis=evaluation_set.basis,
        rows=int(evaluation_set.is_normal.sum()),
        anomalies=int(evaluation_set.is_anomalous.sum()),
        probes=len(evaluation_set.families),
        standings=results,
        failures=failures,
        skipped=search.skipped_candidates,
        winner=winner,
        why=reason,
        unit=search.schema.traits.row_noun,
    )


def _select_winner(
    search: ModelSearch,
    evaluation_set: EvaluationSet,
    results: list[CandidateResult],
    trials: dict[str, Trial],
) -> tuple[str, str]:
    """Return the name of the winner and the reason. `results` are in descending order."""
    if (
        search.known_anomaly_count
        and not search.candidate_set.required_alternatives
        and evaluation_set.basis == "probes"
    ):
        return DEFAULT_CANDIDATE, "it uses the labels, which are too few for evaluation"
    # An alternative that wins on the labelled types must still detect unknown types.
    min_synthetic_auroc = (
        next(result.probes for result in results if result.name == DEFAULT_CANDIDATE)
        - _MAX_SYNTHETIC_AUROC_LOSS
    )
    best_name = next(result.name for result in results if result.probes >= min_synthetic_auroc)
    if best_name == DEFAULT_CANDIDATE or not len(evaluation_set.families):
        return DEFAULT_CANDIDATE, "no alternative has a higher AUROC"
    difference = bootstrap_auroc_difference(
        evaluation_set.get_class_scores(trials[best_name]),
        evaluation_set.get_class_scores(trials[DEFAULT_CANDIDATE]),
        evaluation_set.bootstrap_groups[evaluation_set.basis],
        _CONFIDENCE,
        search.settings.seed,
    )
    if difference.low > _MIN_IMPROVEMENT[evaluation_set.basis]:
        return (
            best_name,
            f"its AUROC on {evaluation_set.basis} is significantly higher than the default's,"
            f" by {100 * difference.value:.1f} points",
        )
    return DEFAULT_CANDIDATE, f"no alternative is significantly better on {evaluation_set.basis}"
