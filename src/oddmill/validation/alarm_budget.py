"""Tests whether a scorer flags more of some rows than of its calibration rows."""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc
from scipy.stats import hypergeom

from oddmill.inference.scorer import Scorer

# An alarm is confident if its p-value is at most this fraction of the false-alarm rate.
CONFIDENT_ALARM_FRACTION = 0.2


@dataclass(frozen=True)
class AlarmExcess:
    """`baseline_rate` is that of the calibration rows. `p_value` is from Fisher's exact test."""

    rate: float
    baseline_rate: float
    p_value: float


def flag_scores(scorer: Scorer, scores: np.ndarray, rate: float) -> np.ndarray:
    """Return which `scores` are alarms at the achievable false-alarm rate nearest to `rate`."""
    calibration = scorer.manifest.calibration
    return calibration.compute_p_values(scores) <= calibration.get_achievable_rate(rate)


def get_common_rate(challenger: Scorer, reference: Scorer) -> float:
    """Return the challenger's false-alarm rate, as far as `reference` can achieve it.

    Both are compared at this rate, so that a changed `false_alarm_rate` is not a regression.
    """
    return reference.manifest.calibration.get_achievable_rate(challenger.false_alarm_rate)


def measure_alarm_excess(scorer: Scorer, scores: np.ndarray, rate: float) -> AlarmExcess:
    """Compare the alarms at `rate` among `scores` with those among all calibration rows.

    It is a two-sample test, since the threshold comes from a sample too.
    """
    reference = scorer.manifest.calibration.all_scores
    alarm_count = int(flag_scores(scorer, scores, rate).sum())
    baseline_count = int(flag_scores(scorer, reference, rate).sum())
    counts = [alarm_count, len(reference) + len(scores), baseline_count + alarm_count, len(scores)]
    effective_counts = np.array(counts) // scorer.manifest.table.traits.dependence
    sample_alarms, total_rows, total_alarms, sample_rows = effective_counts
    return AlarmExcess(
        rate=alarm_count / max(len(scores), 1),
        baseline_rate=baseline_count / len(reference),
        p_value=float(hypergeom.sf(sample_alarms - 1, total_rows, total_alarms, sample_rows)),
    )


def exceeds_budget(scorer: Scorer, scores: np.ndarray, factor: float, level: float) -> bool:
    """Return whether alarms are over `factor` times the budget, with a p-value below `level`.

    Confident alarms are also tested separately, since they are much rarer by chance.
    """
    budget = scorer.false_alarm_rate
    alarms = measure_alarm_excess(scorer, scores, budget)
    if alarms.rate <= factor * max(alarms.baseline_rate, budget):
        return False
    confident = measure_alarm_excess(scorer, scores, CONFIDENT_ALARM_FRACTION * budget)
    return min(alarms.p_value, confident.p_value) < level


def is_significant_excess(
    count: int, total: int, rate: float, level: float, dependence: int = 1
) -> bool:
    """Return whether a binomial test of `count` in `total` against `rate` has p below `level`.

    `dependence` consecutive rows count as one independent observation.
    """
    count //= dependence
    total //= dependence
    return count > 0 and rate < 1 and bool(bdtrc(count - 1, total, rate) < level)
