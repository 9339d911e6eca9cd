from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from oddmill.registry.gate.forgetting import ScoredBatch, find_lost_alarms

UNIFORM_SCORES = (np.arange(1_000) + 0.5) / 1_000
SCHEMA = SimpleNamespace(traits=SimpleNamespace(dependence=1, has_independent_rows=False))
# A scorer whose scores on normal rows are uniform, and which reads them from the features.
SCORER = SimpleNamespace(
    version=1,
    false_alarm_rate=0.01,
    conform_to_schema=lambda features: features,
    score_batch=lambda features: features.reference_scores,
    manifest=SimpleNamespace(
        table=SCHEMA,
        calibration=SimpleNamespace(
            all_scores=UNIFORM_SCORES,
            compute_p_values=lambda scores: 1 - scores,
            get_achievable_rate=lambda rate: rate,
        ),
    ),
)


@dataclass
class StubFeatures:
    reference_scores: np.ndarray
    schema = SCHEMA


def make_batches(lost_counts):
    """Return a batch for each count, with that many extreme rows that only the reference flags."""
    return [
        ScoredBatch(
            f"batch {index}",
            StubFeatures(np.append(UNIFORM_SCORES, np.full(count, 2.0))),
            np.append(UNIFORM_SCORES, np.full(count, 0.5)),
        )
        for index, count in enumerate(lost_counts)
    ]


def find_codes(lost_counts):
    regressions = find_lost_alarms(SCORER, SCORER, make_batches(lost_counts))
    return [regression.code for regression in regressions]


def test_a_large_loss_is_found_in_a_single_batch():
    assert find_codes([0]) == []
    assert find_codes([20]) == ["lost_alarms"]


def test_a_slow_attack_is_found_only_in_the_three_newest_batches_together():
    assert find_codes([7, 7, 7, 0, 0, 0, 0]) == ["lost_alarms"]
    # The same loss is insignificant in one batch, in two, and in all seven together.
    assert find_codes([7]) == []
    assert find_codes([7, 7, 0, 0, 0, 0, 0]) == []
    assert find_codes([0, 0, 0, 0, 7, 7, 7]) == []
