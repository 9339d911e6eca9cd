"""Collects the gate's evidence on a version: score comparisons, metadata and regressions."""

from contextlib import suppress
from typing import Any

import pandas as pd

from oddmill.dataset.rows import BATCH_INDEX
from oddmill.errors import DataError, IntegrityError, OddmillError
from oddmill.io.files import hash_json
from oddmill.registry.batches import read_admitted_data
from oddmill.registry.gate.comparison import (
    HoldoutSet,
    compare_on_synthetic_anomalies,
    compare_scorers,
)
from oddmill.registry.gate.regressions import RegressionSearch
from oddmill.registry.ledger.details import VerdictDetails
from oddmill.registry.ledger.entries import State
from oddmill.registry.ledger.evidence import Evidence
from oddmill.registry.rollback_review import find_undone_decisions
from oddmill.registry.versions import Version, VersionRegistry
from oddmill.training.sampling import group_by_batch, load_segment_training_rows

_MAX_RECENT_VERDICTS = 50
_EXTENDED_HOLDOUT_ROWS = 1_200


def collect_evidence(
    versions: VersionRegistry,
    challenger_number: int,
    state: State,
    rows: pd.DataFrame | None = None,
) -> Evidence:
    """Compare version `challenger_number` with the champion of `state`.

    `rows` are the segment's training rows, if the caller has already sampled them.
    """
    version = versions.get_active_version(challenger_number)
    challenger = version.load_scorer()
    evaluation = version.read_record("evaluation")
    excluded_keys = set(evaluation["borrowed_keys"])
    fields: dict[str, Any] = {}
    reference = _find_reference(versions, version, state)
    champion = None
    if reference and state.champion is None:
        fields = {"pooled": reference.number}
    elif reference:
        fields = {
            "same_detector": reference.registration.detector == version.registration.detector,
            "newer_data": reference.registration.data != version.registration.data
            and version.number > reference.number,
            "changed_method": reference.registration.candidate != version.registration.candidate,
            "changed_settings": reference.registration.settings != version.registration.settings,
        }
    if reference:
        try:
            champion = reference.load_scorer()
            excluded_keys |= set(reference.read_record("evaluation")["borrowed_keys"])
        except OddmillError as error:
            fields["champion_fault"] = str(error)

    project = versions.project
    admitted = read_admitted_data(project)
    if rows is None:
        rows = load_segment_training_rows(
            project.partition_store, admitted, project.settings, version.segment
        )
    batches = group_by_batch(rows)
    holdout = HoldoutSet.from_batches(batches, challenger, excluded_keys)
    # A holdout set changes with the data, so its earlier uses are among the last verdicts.
    verdicts = versions.ledger.find_entries("verdict", "promote", limit=_MAX_RECENT_VERDICTS)
    earlier_evidence = (entry.get_details(VerdictDetails).evidence for entry in verdicts)
    use_count = 1 + next((e.uses for e in earlier_evidence if e.hold_out == holdout.digest), 0)
    seed = int(hash_json([version.registration.scorer, holdout.digest])[:8], 16)
    policy = project.settings.gate
    fields |= compare_scorers(challenger, champion, holdout, policy, seed)
    synthetic = fields.get("probes")
    if (
        champion
        and synthetic
        and synthetic.difference.low <= -policy.margin < synthetic.difference.high
    ):
        # The confidence interval contains -margin. A larger holdout set narrows it.
        extended = HoldoutSet.from_batches(
            batches, challenger, excluded_keys, _EXTENDED_HOLDOUT_ROWS
        )
        if extended.digest != holdout.digest:
            fields["probes"] = compare_on_synthetic_anomalies(
                challenger, champion, extended, policy, seed
            )

    sampled_batch_ids = {admitted.batches[number].id for number in rows[BATCH_INDEX].unique()}
    regressions = list(find_undone_decisions(versions, version, sampled_batch_ids))
    if reference and champion and fields["finite"] and "champion_fault" not in fields:
        search = RegressionSearch(versions, challenger, reference, admitted, rows, holdout)
        if state.champion is None:
            regressions += search.find_lost_labels(champion)
        elif not fields["same_detector"]:
            approved = reference
            if state.baseline_version and not versions.is_retired(state.baseline_version):
                approved = versions.get_version(state.baseline_version)
            try:
                regressions += search.find_regressions(approved, seed)
                fields["has_accepted_data"] = bool(search.accepted_batches)
            except (DataError, IntegrityError) as error:
                fields["champion_fault"] = str(error)

    normal_features = holdout.sample.feature_batch.take(~holdout.sample.is_anomalous)
    if len(normal_features) and state.baseline_version not in (
        None,
        version.number,
        state.champion,
    ):
        with suppress(OddmillError):
            baseline = versions.load_scorer(state.baseline_version)
            flags = baseline.apply_threshold(
                baseline.score_batch(baseline.conform_to_schema(normal_features))
            )[1]
            fields["alarm_rates"][str(state.baseline_version)] = float(flags.mean())
    return Evidence(
        challenger=version.number,
        champion=state.champion,
        uses=use_count,
        export_gap=evaluation["export_gap"],
        baseline_version=state.baseline_version,
        regressions=regressions,
        **fields,
    )


def _find_reference(versions: VersionRegistry, challenger: Version, state: State) -> Version | None:
    """Return the champion or, for a segment without one, the pooled version that serves it."""
    number = state.champion
    if number is None and challenger.segment:
        number = versions.for_segment("").ledger.get_state().champion
    return None if number is None else versions.get_version(number)
