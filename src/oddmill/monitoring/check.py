"""Checks recent predictions: the alarm rate, drift, and disagreement with the shadow model."""

from typing import Any

import numpy as np
import pandas as pd

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.monitoring.drift import SIGNIFICANCE_LEVEL, find_drifted_columns, measure_numeric_shift
from oddmill.monitoring.log import PredictionLog
from oddmill.monitoring.prediction_batch import PredictionBatch
from oddmill.registry.versions import Version, VersionRegistry
from oddmill.settings import MonitorSettings, validate_settings
from oddmill.training.sampling import load_segment_training_rows
from oddmill.validation.alarm_budget import measure_alarm_excess
from oddmill.validation.contract import select_presumed_normal
from oddmill.validation.screening import sample_reference_rows

_MAX_REFERENCE_ROWS = 5_000
_MAX_REFERENCE_BATCHES = 30
_MAX_EXAMPLES = 10


def check_production(versions: VersionRegistry) -> dict[str, Any]:
    """Return a report on each champion's recent predictions, from the server and `oddmill score`.

    Unless `versions` is that of one segment, the segments' reports are nested under `sites`.
    """
    report = _check_champion(versions)
    states = {} if versions.ledger.segment else versions.get_segment_states()
    segment_reports = {
        segment: _check_champion(versions.for_segment(segment))
        for segment, state in states.items()
        if state.champion
    }
    if segment_reports:
        report["sites"] = segment_reports
    for segment, segment_report in segment_reports.items():
        report["alerts"] += [f"{alert} at {segment}" for alert in segment_report["alerts"]]
    return report


def _check_champion(versions: VersionRegistry) -> dict[str, Any]:
    policy = versions.project.settings.monitor
    version = versions.get_active_version()
    batches = []
    row_count = 0
    for batch in PredictionLog(versions.project).iter_recent_batches(version.number, policy.hours):
        batches.append(batch)
        row_count += len(batch)
        if row_count >= policy.max_rows:
            break
    report: dict[str, Any] = {
        "version": version.number,
        "rows": row_count,
        "alerts": [],
        "shadow": _compare_with_shadow(batches, versions.ledger.get_state().challenger),
    }
    if row_count < policy.min_rows:
        return report

    scorer = version.load_scorer()
    scores = np.concatenate([batch.results[:, 1] for batch in batches])
    report |= evaluate_served_scores(scorer, scores, policy)
    logged_inputs = [batch.inputs for batch in batches if batch.inputs is not None]
    if scorer.manifest.table.traits.is_file_backed:
        report["unit"] = scorer.manifest.table.traits.row_noun
    elif version.segment and not report["alerts"]:
        # The comparison takes one pass over the data per segment.
        report["columns_skipped"] = True
    elif logged_inputs:
        report["moved_columns"] = find_drifted_columns(
            _sample_training_inputs(versions, version, scorer),
            FeatureBatch.concatenate(logged_inputs),
            policy.min_drift,
        )
    return report


def evaluate_served_scores(
    scorer: Scorer, scores: np.ndarray, policy: MonitorSettings
) -> dict[str, Any]:
    """Test `scores` for excess alarms and for drift, and return those fields of the report.

    Both are two-sample tests against the untrimmed calibration scores of `scorer`.
    """
    reference = scorer.manifest.calibration.all_scores
    dependence = scorer.manifest.table.traits.dependence
    # Rounding keeps equal rows equal, although their scores differ in the last bits.
    shift = measure_numeric_shift(reference.round(3), scores.round(3), dependence)
    excess = measure_alarm_excess(scorer, scores, scorer.false_alarm_rate)
    max_rate = policy.alarm_factor * max(excess.baseline_rate, scorer.false_alarm_rate)
    alerts = {
        "alarm rate": excess.p_value < SIGNIFICANCE_LEVEL and excess.rate > max_rate,
        "drift": shift.p_value < SIGNIFICANCE_LEVEL and shift.effect_size >= policy.min_drift,
    }
    return {
        "alarm_rate": excess.rate,
        "budget": scorer.false_alarm_rate,
        "usual_alarm_rate": excess.baseline_rate,
        "drift": {"size": shift.effect_size, "p_value": shift.p_value},
        "alerts": [name for name, is_raised in alerts.items() if is_raised],
    }


def _sample_training_inputs(
    versions: VersionRegistry, version: Version, scorer: Scorer
) -> FeatureBatch:
    store = versions.project.partition_store
    schema = scorer.manifest.table
    admitted = version.read_admitted_data()
    if version.segment:
        settings = validate_settings(version.read_record("settings"))
        rows = load_segment_training_rows(store, admitted, settings, version.segment)
    else:
        rows = sample_reference_rows(store, admitted.batches[-_MAX_REFERENCE_BATCHES:], schema)
    rows = select_presumed_normal(rows, schema)
    return scorer.parse_inputs(rows.sample(min(len(rows), _MAX_REFERENCE_ROWS), random_state=0))


def _compare_with_shadow(
    batches: list[PredictionBatch], challenger: int | None
) -> dict[str, Any] | None:
    """Count the disagreements between the champion and `challenger`, and list the largest."""
    batches = [batch for batch in batches if challenger and batch.shadow_version == challenger]
    if not batches:
        return None
    # The champion's p-value and flag, then the challenger's.
    results = np.concatenate(
        [
            np.hstack([batch.results[:, 2:], batch.shadow_results])
            for batch in batches
            if batch.shadow_results is not None
        ]
    )
    rows = pd.DataFrame(results[:, [0, 2]], columns=["champion_p_value", "challenger_p_value"])
    rows.insert(0, "id", [row_id for batch in batches for row_id in batch.ids])
    prediction_ids = [id_ for batch in batches for id_ in batch.get_prediction_ids()]
    rows.insert(0, "prediction_id", prediction_ids)
    champion_flags = results[:, 1] > 0
    challenger_flags = results[:, 3] > 0
    log_ratios = pd.Series(np.abs(np.log(results[:, 0] / results[:, 2])))
    largest = log_ratios[champion_flags != challenger_flags].nlargest(_MAX_EXAMPLES)
    examples = rows.loc[largest.index].astype(object)
    return {
        "version": challenger,
        "rows": len(rows),
        "both": int((champion_flags & challenger_flags).sum()),
        "champion_only": int((champion_flags & ~challenger_flags).sum()),
        "challenger_only": int((~champion_flags & challenger_flags).sum()),
        "examples": examples.where(examples.notna(), None).to_dict("records"),
    }
