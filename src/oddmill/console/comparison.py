"""Compares a version with a baseline: their training records, and their scores on the same rows."""

from typing import Any

import numpy as np
import pandas as pd

from oddmill.console import charts
from oddmill.console.state import Console
from oddmill.dataset.rows import (
    FILE,
    LINE,
    SPLIT,
    SPLIT_KEY,
    Split,
    add_missing_feature_columns,
    load_feature_batch,
)
from oddmill.dataset.store import SAMPLE_ROWS
from oddmill.errors import OddmillError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import Schema
from oddmill.inference.scorer import Scorer
from oddmill.monitoring.embedding import compute_embeddings, compute_pca_projection
from oddmill.project.context import Project
from oddmill.registry.versions import Version
from oddmill.settings import validate_settings
from oddmill.training.report import Evaluation
from oddmill.training.sampling import group_by_batch, load_segment_training_rows

_MAX_BATCHES = 10
_MAX_ROWS = 2_000
_MIN_HELD_OUT_ROWS = 30
_MAX_EXAMPLES = 8
_MAX_COMPONENTS = 16


def compare_versions(
    console: Console, project: Project, version: Version, baseline: Version | None
) -> dict[str, Any]:
    """Score the newest rows of `version`'s data with both, and return the template variables.

    An error of `baseline` is returned as `baseline_error`, and does not affect `version`'s side.
    """
    scorer = console.get_scorer(version)
    sides = {"selected": _read_records(version)}
    baseline_error = None
    if baseline:
        try:
            sides["baseline"] = _read_records(baseline)
        except OddmillError as error:
            baseline_error = str(error)
    trained_keys = [key for side in sides.values() for key in side["evaluation"].borrowed_keys]
    rows, values, is_held_out = _load_newest_rows(
        project, version, scorer.manifest.table, trained_keys
    )
    sides["selected"] |= _summarize_scores(scorer, values)
    disagreements = None
    if baseline and not baseline_error:
        try:
            baseline_scorer = console.get_scorer(baseline)
            baseline_values = baseline_scorer.conform_to_schema(values)
            sides["baseline"] |= _summarize_scores(baseline_scorer, baseline_values)
            scorers = {"selected": scorer, "baseline": baseline_scorer}
            disagreements = _find_disagreements(sides, rows, values, scorers)
        except OddmillError as error:
            baseline_error = str(error)
    return {
        "sides": [
            sides[role] | {"role": role} for role in ("baseline", "selected") if role in sides
        ],
        "row_count": len(rows),
        "row_noun": values.schema.traits.row_noun,
        "is_held_out": is_held_out,
        "disagreements": disagreements,
        "baseline_error": baseline_error,
    }


def _read_records(version: Version) -> dict[str, Any]:
    return {
        "number": version.number,
        "evaluation": Evaluation.model_validate(version.read_record("evaluation")),
        "encoders": version.read_record("encoders"),
    }


def _load_newest_rows(
    project: Project, version: Version, schema: Schema, trained_keys: list[str]
) -> tuple[pd.DataFrame, FeatureBatch, bool]:
    """Return the rows, their features, and whether they are held out.

    They are from the gate split, without `trained_keys`, unless that leaves too few.
    """
    max_rows = min(_MAX_ROWS, schema.traits.max_gate_rows)
    admitted_data = version.read_admitted_data()
    newest_data = admitted_data.model_copy(
        update={"batches": admitted_data.batches[-_MAX_BATCHES:]}
    )
    store = project.partition_store
    frames: list[pd.DataFrame] = []
    if version.segment or (schema.traits.is_ordered and newest_data.row_count > SAMPLE_ROWS):
        settings = validate_settings(version.read_record("settings"))
        sample = load_segment_training_rows(
            store, admitted_data if version.segment else newest_data, settings, version.segment
        )
        frames = group_by_batch(sample)[::-1]
    else:
        gate_row_count = 0
        for batch in reversed(newest_data.batches):
            frames.append(store.sample_batch(batch, batch.left_out))
            gate_row_count += (frames[-1][SPLIT] == Split.GATE).sum()
            if gate_row_count >= max_rows:
                break
    all_rows = pd.concat(frames, ignore_index=True)
    is_trained = all_rows[SPLIT_KEY].isin(np.array(trained_keys, np.uint64))
    held_out_rows = all_rows[(all_rows[SPLIT] == Split.GATE) & ~is_trained]
    is_held_out = len(held_out_rows) >= _MIN_HELD_OUT_ROWS
    rows = (held_out_rows if is_held_out else all_rows).iloc[:max_rows]
    values = load_feature_batch(add_missing_feature_columns(rows, schema), schema, all_rows)
    return rows, values, is_held_out


def _summarize_scores(scorer: Scorer, values: FeatureBatch) -> dict[str, Any]:
    scores = scorer.score_batch(values)
    p_values, flags = scorer.apply_threshold(scores)
    embeddings = compute_embeddings(scorer, values)
    projection = compute_pca_projection(embeddings)
    return {
        "p_values": p_values,
        "flags": flags,
        "budget": scorer.false_alarm_rate,
        "histogram": charts.make_score_histogram(scores, flags),
        "projection": projection._replace(spectrum=projection.spectrum[:_MAX_COMPONENTS].tolist()),
        "dimension_count": int((np.ptp(embeddings, axis=0) > 0).sum()),
        "scatter_paths": charts.format_scatter_paths(
            projection.points, {"series": ~flags, "flagged": flags}
        ),
    }


def _find_disagreements(
    sides: dict[str, Any], rows: pd.DataFrame, values: FeatureBatch, scorers: dict[str, Scorer]
) -> dict[str, Any]:
    """Count the rows that only one version flags, and explain those whose p-values differ most."""
    selected = sides["selected"]
    baseline = sides["baseline"]
    indices = np.flatnonzero(selected["flags"] != baseline["flags"])
    log_ratios = np.abs(np.log(selected["p_values"] / baseline["p_values"]))[indices]
    examples = []
    for index in indices[np.argsort(-log_ratios)[:_MAX_EXAMPLES]]:
        flagged_by = "selected" if selected["flags"][index] else "baseline"
        scorer = scorers[flagged_by]
        row_values = scorer.conform_to_schema(values.take(slice(index, index + 1)))
        examples.append(
            {
                "name": _format_row_name(rows.iloc[index], scorer.manifest.table.id),
                "flagged_by": flagged_by,
                "attribution": next(iter(scorer.explain_batch(row_values, 1)), None),
                "selected_p_value": selected["p_values"][index],
                "baseline_p_value": baseline["p_values"][index],
            }
        )
    return {
        "both": int((selected["flags"] & baseline["flags"]).sum()),
        "selected_only": int((selected["flags"] & ~baseline["flags"]).sum()),
        "baseline_only": int((~selected["flags"] & baseline["flags"]).sum()),
        "examples": examples,
    }


def _format_row_name(row: pd.Series, id_column: str | None) -> str:
    """Return the row's id, or else its source file and row number."""
    row_id = row.get(id_column)
    return f"{row[FILE]}, row {row[LINE]}" if pd.isna(row_id) else row_id
