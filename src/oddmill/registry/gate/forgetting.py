"""Finds anomalies that a reference version flags and the challenger no longer does."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.registry.ledger.evidence import Regression
from oddmill.training.splits import Sample
from oddmill.validation.alarm_budget import (
    CONFIDENT_ALARM_FRACTION,
    flag_scores,
    get_common_rate,
    is_significant_excess,
)
from oddmill.validation.drift_correction import score_without_drift

_SIGNIFICANCE_LEVEL = 1e-3
_MAX_LOST_SHARE = 0.25
_MIN_LOST_LABELS = 2
_NEWEST_BATCH_COUNT = 3


@dataclass(frozen=True)
class ScoredBatch:
    """Unlabelled rows of one batch, with the challenger's scores. `name` is for messages."""

    name: str
    features: FeatureBatch
    challenger_scores: np.ndarray
    is_blocked: bool = False


def find_lost_alarms(
    challenger: Scorer, reference: Scorer, batches: list[ScoredBatch]
) -> Iterator[Regression]:
    """Yield a regression if, in one batch or in all together, too many alarms are lost.

    Two sound versions disagree on many of their false alarms, so the loss must exceed what the
    alarm budget explains. Alarms that a shift of all rows explains do not count. `batches` begin
    with the newest admitted ones.
    """
    rate = get_common_rate(challenger, reference)
    dependence = reference.manifest.table.traits.dependence
    flags_by_name = {
        batch.name: _flag_batch(challenger, reference, batch, rate) for batch in batches
    }
    if len(batches) > 1:
        all_flags = list(flags_by_name.values())
        flags_by_name["the recent batches"] = np.dstack(all_flags)
        # Slow poisoning is insignificant in each batch, and is diluted in all of them together.
        flags_by_name["the newest batches"] = np.dstack(all_flags[:_NEWEST_BATCH_COUNT])
    for name, flags in flags_by_name.items():
        for (is_alarm, is_retained), chance_rate in zip(flags, (rate, rate / 4), strict=True):
            lost_count = int((is_alarm & ~is_retained).sum())
            if lost_count > _MAX_LOST_SHARE * is_alarm.sum() and is_significant_excess(
                lost_count, len(is_alarm), chance_rate, _SIGNIFICANCE_LEVEL, dependence
            ):
                message = (
                    f"it no longer flags {lost_count:,} of {is_alarm.sum():,} alarms of version"
                    f" {reference.version} in {name}"
                )
                yield Regression(code="lost_alarms", version=reference.version, message=message)
                return


def _flag_batch(
    challenger: Scorer, reference: Scorer, batch: ScoredBatch, rate: float
) -> np.ndarray:
    """Return flags of shape (2, 2, n), indexed by alarm level and then by scorer.

    The levels are all alarms and confident alarms. For each, the flags say which rows are such
    alarms of `reference`, and which the challenger retains. A row near the threshold can fall on
    either side, so an ordinary alarm counts as retained up to twice the rate.
    """
    features = reference.conform_to_schema(batch.features)
    scores = reference.score_batch(features)
    is_retained = flag_scores(challenger, batch.challenger_scores, rate)
    is_alarm = flag_scores(reference, scores, rate)
    # An incident that fills a batch looks like a shift of all its rows.
    is_whole_incident = batch.is_blocked and is_alarm.mean() >= 0.5
    # The correction scores the rows again, so it is skipped if few alarms are lost without it.
    if not is_whole_incident and (is_alarm & ~is_retained).mean() > rate / 4:
        scores = score_without_drift(reference, features, scores)
    is_nearly_retained = flag_scores(challenger, batch.challenger_scores, 2 * rate)
    return np.array(
        [
            [flag_scores(reference, scores, rate), is_nearly_retained],
            [flag_scores(reference, scores, CONFIDENT_ALARM_FRACTION * rate), is_retained],
        ]
    )


def find_lost_labels(
    challenger: Scorer, reference: Scorer, anomalies: Sample, recent: FeatureBatch
) -> Iterator[Regression]:
    """Yield a regression for each type of labelled `anomalies` that is flagged much less often.

    A stale reference gets no credit for flagging everything: its threshold is raised until it flags
    no more of the `recent` rows than the challenger does, or than twice the budget.
    """
    rate = get_common_rate(challenger, reference)
    scores = reference.score_batch(reference.conform_to_schema(anomalies.feature_batch))
    was_flagged = flag_scores(reference, scores, rate)
    if len(recent):
        challenger_rate = flag_scores(challenger, challenger.score_batch(recent), rate).mean()
        recent_scores = reference.score_batch(reference.conform_to_schema(recent))
        was_flagged &= scores >= np.quantile(recent_scores, 1 - max(challenger_rate, 2 * rate))
    is_flagged = flag_scores(challenger, challenger.score_batch(anomalies.feature_batch), rate)
    for anomaly_type in np.unique(anomalies.anomaly_types):
        reference_count = int(was_flagged[anomalies.anomaly_types == anomaly_type].sum())
        challenger_count = int(is_flagged[anomalies.anomaly_types == anomaly_type].sum())
        if reference_count - challenger_count >= max(
            _MIN_LOST_LABELS * anomalies.feature_batch.schema.traits.dependence,
            _MAX_LOST_SHARE * reference_count,
        ):
            message = (
                f"it flags {challenger_count:,} anomalies labelled {anomaly_type!r}, where version"
                f" {reference.version} flags {reference_count:,}"
            )
            yield Regression(code="lost_labels", version=reference.version, message=message)
