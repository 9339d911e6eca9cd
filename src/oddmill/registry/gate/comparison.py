"""Compares a challenger and a champion by scoring both on the same holdout set."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from oddmill.dataset.rows import (
    DIGEST,
    SPLIT,
    SPLIT_KEY,
    Split,
    get_anomaly_types,
    hash_with_occurrence,
)
from oddmill.errors import DataError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.io.files import hash_bytes
from oddmill.modality import get_modality
from oddmill.registry.ledger.evidence import Comparison
from oddmill.settings import GateSettings
from oddmill.training.metrics import ClassScores, bootstrap_auroc_difference, compute_auroc
from oddmill.training.splits import Sample
from oddmill.validation.alarm_budget import exceeds_budget

_MIN_NORMAL_ROWS = 300
_MIN_VETO_ANOMALIES = 3
_BUDGET_SIGNIFICANCE_LEVEL = 0.01
_MAX_FLAGGED_SHARE = 0.2
_MIN_GROUPS = 5


@dataclass(frozen=True)
class HoldoutSet:
    """Gate rows: the newest that are not anomalies, and known anomalies of any age."""

    sample: Sample
    digest: str

    @classmethod
    def from_batches(
        cls,
        batches: list[pd.DataFrame],
        challenger: Scorer,
        excluded_keys: Collection[str],
        min_rows: int = _MIN_NORMAL_ROWS,
    ) -> HoldoutSet:
        """Select the holdout set from the gate split of `batches`.

        Args:
            batches: The rows of each batch, in order of arrival.
            challenger: Supplies the schema.
            excluded_keys: The split keys that one of the models was trained on.
            min_rows: The newest batches supply at least this many non-anomalous rows.
        """
        schema = challenger.manifest.table
        selected = []
        normal_count = 0
        max_rows = schema.traits.max_gate_rows
        batches = (
            batches if schema.traits.is_ordered else [b[b[SPLIT] == Split.GATE] for b in batches]
        )
        all_rows = pd.concat(batches, ignore_index=True)
        ends = np.cumsum([len(rows) for rows in batches])
        for end, batch in reversed(list(zip(ends, batches, strict=True))):
            rows = all_rows.iloc[end - len(batch) : end]
            rows = rows[
                (rows[SPLIT] == Split.GATE)
                & ~rows[SPLIT_KEY].isin(np.array(list(excluded_keys), np.uint64))
            ]
            # Sorted by split key, a table's first rows could all belong to one large group.
            sort_keys = (
                hash_with_occurrence(rows[DIGEST].to_numpy())
                if schema.traits.has_independent_rows
                else rows[SPLIT_KEY]
            )
            rows = rows.iloc[np.lexsort([rows[DIGEST], sort_keys])]
            is_anomalous = get_anomaly_types(rows, schema).astype(bool)
            normal_limit = max_rows if normal_count < min_rows else 0
            selected += [rows[is_anomalous][:max_rows], rows[~is_anomalous][:normal_limit]]
            normal_count += len(selected[-1])
        rows = pd.concat(selected).iloc[: 4 * max_rows]
        return cls(
            Sample.from_frame(rows, schema, all_rows),
            hash_bytes(np.sort(rows[DIGEST].to_numpy()).tobytes()),
        )


def compare_scorers(
    challenger: Scorer,
    champion: Scorer | None,
    holdout: HoldoutSet,
    policy: GateSettings,
    seed: int,
) -> dict[str, Any]:
    """Return the fields of `Evidence` that are computed from scores on `holdout`."""
    sample = holdout.sample
    is_normal = ~sample.is_anomalous & ~sample.is_model_selected
    scores = challenger.score_batch(sample.feature_batch)
    flags = challenger.apply_threshold(scores)[1]
    alarm_rates: dict[str, float] = {}
    fields: dict[str, Any] = {
        "rows": int(is_normal.sum()),
        "hold_out": holdout.digest,
        "finite": _has_finite_scores(challenger, scores),
        "spread": float(np.ptp(np.nan_to_num([*scores, *challenger.manifest.calibration.scores]))),
        "false_alarm_rate": challenger.false_alarm_rate,
        "dependence": sample.feature_batch.schema.traits.dependence,
        "known_normals": int((is_normal & sample.is_known_normal).sum()),
        "false_alarms": int(flags[is_normal & sample.is_known_normal].sum()),
        "alarm_rates": alarm_rates,
    }
    is_presumed_normal = ~sample.is_anomalous
    if is_presumed_normal.any():
        alarm_rates[str(challenger.version)] = float(flags[is_presumed_normal].mean())
    if champion is None or not fields["finite"]:
        return fields
    try:
        champion_scores = champion.score_batch(champion.conform_to_schema(sample.feature_batch))
    except DataError as error:
        return fields | {"champion_fault": str(error)}
    if is_presumed_normal.any():
        normal_scores = champion_scores[is_presumed_normal]
        champion_flags = champion.apply_threshold(normal_scores)[1]
        alarm_rates[str(champion.version)] = float(champion_flags.mean())
        fields["champion_over_budget"] = exceeds_budget(
            champion, normal_scores, policy.false_alarm_factor, _BUDGET_SIGNIFICANCE_LEVEL
        )
    if not _has_enough_rows(sample, is_normal, policy):
        return fields

    for name, mask, min_count in (
        ("labels", sample.is_anomalous & ~sample.is_model_selected, policy.min_anomalies),
        ("known_anomalies", sample.is_anomalous, _MIN_VETO_ANOMALIES),
    ):
        if mask.sum() >= min_count:
            fields[name] = _compare_aurocs(
                ClassScores(scores[is_normal], scores[mask]),
                ClassScores(champion_scores[is_normal], champion_scores[mask]),
                ClassScores(sample.keys[is_normal], sample.keys[mask]),
                policy,
                seed,
            )
    scored = ((challenger, scores), (champion, champion_scores))
    if synthetic := _compare_synthetic(scored, sample, is_normal, policy, seed):
        fields["probes"] = synthetic
    return fields


def compare_on_synthetic_anomalies(
    challenger: Scorer, champion: Scorer, holdout: HoldoutSet, policy: GateSettings, seed: int
) -> Comparison | None:
    """Compute only the `probes` field of `compare_scorers`, or None where that omits it."""
    sample = holdout.sample
    is_normal = ~sample.is_anomalous & ~sample.is_model_selected
    scores = challenger.score_batch(sample.feature_batch)
    if not (_has_finite_scores(challenger, scores) and _has_enough_rows(sample, is_normal, policy)):
        return None
    try:
        champion_scores = champion.score_batch(champion.conform_to_schema(sample.feature_batch))
    except DataError:
        return None
    scored = ((challenger, scores), (champion, champion_scores))
    return _compare_synthetic(scored, sample, is_normal, policy, seed)


def _has_finite_scores(scorer: Scorer, scores: np.ndarray) -> bool:
    return bool(np.isfinite([*scores, *scorer.manifest.calibration.scores]).all())


def _has_enough_rows(sample: Sample, is_normal: np.ndarray, policy: GateSettings) -> bool:
    group_count = len(np.unique(sample.keys[is_normal]))
    return group_count >= _MIN_GROUPS and is_normal.sum() >= policy.min_rows


def _compare_synthetic(
    scored: Sequence[tuple[Scorer, np.ndarray]],
    sample: Sample,
    is_normal: np.ndarray,
    policy: GateSettings,
    seed: int,
) -> Comparison | None:
    """`scored` is the challenger and then the champion, each with its scores of `sample`."""
    # Unlabelled rows that a label-aware model flags are probably more of the labelled anomalies.
    for scorer, scores in scored:
        is_flagged = scorer.apply_threshold(scores)[1] & ~sample.is_known_normal
        if scorer.has_label_free_scores and is_flagged[is_normal].mean() < _MAX_FLAGGED_SHARE:
            is_normal = is_normal & ~is_flagged
    schema = sample.feature_batch.schema
    synthetic = get_modality(schema.modality).make_synthetic_anomalies(
        sample.feature_batch.take(is_normal),
        schema.traits.gate_synthetic_count,
        seed,
        for_gate=True,
    )
    if not len(synthetic.feature_batch):
        return None
    normal_features = sample.feature_batch.take(is_normal)
    challenger_scores, champion_scores = (
        _score_synthetic(scorer, normal_features, scores[is_normal], synthetic.feature_batch)
        for scorer, scores in scored
    )
    keys = sample.keys[is_normal]
    groups = ClassScores(keys, keys[synthetic.source_indices])
    return _compare_aurocs(challenger_scores, champion_scores, groups, policy, seed)


def _compare_aurocs(
    challenger: ClassScores,
    champion: ClassScores,
    groups: ClassScores,
    policy: GateSettings,
    seed: int,
) -> Comparison:
    """`groups` has the split key of each row, by which the bootstrap resamples."""
    return Comparison(
        anomalies=len(groups.anomalous),
        challenger=compute_auroc(challenger),
        champion=compute_auroc(champion),
        difference=bootstrap_auroc_difference(
            challenger, champion, groups, policy.confidence, seed
        ),
    )


def _score_synthetic(
    scorer: Scorer, normal: FeatureBatch, scores: np.ndarray, synthetic: FeatureBatch
) -> ClassScores:
    """Score with the label-free members only: synthetic anomalies cannot reward label use."""
    synthetic = scorer.conform_to_schema(synthetic)
    if not scorer.has_label_free_scores:
        return ClassScores(scores, scorer.score_batch(synthetic))
    return ClassScores(
        *map(scorer.compute_label_free_scores, (scorer.conform_to_schema(normal), synthetic))
    )
