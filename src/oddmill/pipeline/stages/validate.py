"""Validate: check each batch against the contract, screen it, and admit the passing rows."""

import logging
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from oddmill.dataset.ranges import Ranges, mask_to_ranges, ranges_to_mask
from oddmill.dataset.rows import LABEL, PARSE_ERROR
from oddmill.dataset.snapshot import (
    LABELS_ORIGIN,
    AdmittedBatch,
    AdmittedDataset,
    Batch,
    BatchCheck,
)
from oddmill.dataset.store import SAMPLE_ROWS, PartitionStore
from oddmill.errors import DataError, SettingsError
from oddmill.io.disk_cache import get_or_compute_json
from oddmill.io.files import hash_json, write_json
from oddmill.io.source_digest import hash_modules
from oddmill.pipeline.blocked_rows import BlockedRowMatcher
from oddmill.pipeline.segment_screening import (
    exclude_held_segments,
    get_segment_checks,
    screen_segments,
)
from oddmill.pipeline.tasks import TrackedTasks
from oddmill.project.context import Project
from oddmill.project.paths import ADMITTED_FILE, BATCH_CHECKS_FILE, VALIDATION_FILE
from oddmill.registry.batches import (
    get_batch_decisions,
    make_batch_details,
    read_latest_snapshot,
    record_batch_decision,
)
from oddmill.registry.ledger.details import BatchDetails
from oddmill.registry.versions import VersionRegistry
from oddmill.validation.contract import find_retyped_columns, get_active_expectations, read_contract
from oddmill.validation.data_docs import write_index_page
from oddmill.validation.quarantine import write_quarantine_report
from oddmill.validation.replaced_rows import exclude_replaced_rows
from oddmill.validation.screening import sample_reference_rows, screen_batch, select_screening_rows
from oddmill.validation.window import apply_rolling_window

if TYPE_CHECKING:
    from oddmill.inference.scorer import Scorer

logger = logging.getLogger("oddmill")

_MAX_REFERENCE_BATCHES = 30


def validate(project: Project, tasks: TrackedTasks) -> None:
    """Decide the status of each batch in the snapshot, and write the admitted dataset.

    Raises:
        DataError: One of the newest batches violates the contract, or no batch is admitted.
        SettingsError: A column's type differs between the settings and the contract.
    """
    settings = project.settings
    schema = settings.data_schema
    store = project.partition_store
    snapshot = read_latest_snapshot(project)
    validator = _BatchValidator(project, tasks)
    ledger = validator.versions.ledger
    decisions = get_batch_decisions(ledger, snapshot.batches)
    checks: list[BatchCheck] = []
    anomaly_batches: list[AdmittedBatch] = []
    for batch in snapshot.batches:
        check, excluded_ranges = validator.check_batch(batch, decisions.get(batch.id))
        checks.append(check)
        if check.status in ("admitted", "accepted"):
            admitted = AdmittedBatch(**batch.model_dump(), left_out=excluded_ranges)
            if schema.per and batch.id not in decisions:
                decisions |= get_batch_decisions(ledger, [batch])
            validator.admitted_batches.append(exclude_held_segments(project, admitted, decisions))
            checks += get_segment_checks(admitted, decisions)
        elif check.status in ("held", "excluded"):
            anomaly_batches += _find_labeled_anomalies(store, batch)
    serialized_checks = [check.model_dump() for check in checks]
    write_json(project.root / BATCH_CHECKS_FILE, serialized_checks)
    write_index_page(validator.data_docs_directory, checks)

    batches = validator.admitted_batches
    if settings.data.unique_ids and schema.id and schema.traits.has_independent_rows:
        batches = exclude_replaced_rows(batches, store, schema)
    batches = apply_rolling_window(batches, store, settings)
    dataset = AdmittedDataset(batches=[*anomaly_batches, *batches], drawn=True)
    logger.info(
        f"validate: {dataset.row_count:,} {schema.traits.row_noun} admitted; Data Docs in"
        f" {validator.data_docs_directory / 'index.html'}"
    )
    tasks.tracker.log_batch(
        metrics=[
            ("rows", dataset.row_count, 0),
            ("quarantined_rows", sum(check.quarantined for check in checks), 0),
        ]
    )
    is_empty = not validator.admitted_batches
    fatal_checks = [
        check
        for check in checks
        if check.status == "invalid" and (check.id in snapshot.latest or is_empty)
    ]
    for check in checks:
        if check.quarantined and check.id in snapshot.latest:
            report_path = _get_quarantine_report_path(project, check.id)
            logger.info(f"  {check.quarantined:,} quarantined: {report_path}")
        if check.status in ("held", "invalid") and check not in fatal_checks:
            _log_blocked_batch(check)
    if fatal_checks or is_empty:
        raise _build_validation_error(fatal_checks, ledger.get_state().champion)
    write_json(project.root / VALIDATION_FILE, serialized_checks)
    write_json(project.root / ADMITTED_FILE, dataset.model_dump())


def _find_labeled_anomalies(store: PartitionStore, batch: Batch) -> list[AdmittedBatch]:
    """Return the rows of a blocked batch that are labeled as anomalies, which training keeps."""
    is_excluded = np.ones(batch.row_count, bool)
    for rows in store.iter_chunks(batch, columns=[LABEL, PARSE_ERROR]):
        if LABEL in rows:
            is_excluded[rows.index] = (rows[LABEL].fillna("") == "") | rows[PARSE_ERROR].notna()
    if is_excluded.all():
        return []
    ranges = mask_to_ranges(is_excluded)
    return [AdmittedBatch(id=batch.id, origin=LABELS_ORIGIN, parts=batch.parts, left_out=ranges)]


def _get_quarantine_report_path(project: Project, batch_id: str) -> Path:
    return project.paths.reports / "quarantine" / f"{batch_id}.csv"


def _log_blocked_batch(check: BatchCheck) -> None:
    logger.info(
        f"  batch {check.id} ({check.origin}) is {check.status} and not used for training:"
        f" {'; '.join(check.reasons)}"
    )
    logger.info(
        f"  resolve it with `oddmill batch accept {check.id}` or `oddmill batch exclude {check.id}`"
    )


def _build_validation_error(fatal_checks: list[BatchCheck], champion: int | None) -> DataError:
    outcome = f"Version {champion} stays champion." if champion else "Nothing was trained."
    if not fatal_checks:
        return DataError(
            f"no batch is admitted, so there is no training data\n{outcome}",
            code="no_admitted_batch",
        )
    lines = []
    for check in fatal_checks:
        lines.append(f"batch {check.id} ({check.origin}) violates the contract:")
        lines += [f"  - {reason}" for reason in check.reasons]
    lines.append(outcome)
    lines.append("Correct the source or, if the change is intended, run `oddmill contract update`.")
    return DataError("\n".join(lines), code="contract_violation")


class _BatchValidator:
    """Checks batches in order of arrival. `admitted_batches` are the reference for screening."""

    def __init__(self, project: Project, tasks: TrackedTasks) -> None:
        self.project = project
        self.tasks = tasks
        self.versions = VersionRegistry(project)
        self.settings = project.settings
        self.schema = self.settings.data_schema
        self.store = project.partition_store
        self.contract = get_active_expectations(
            read_contract(project.paths.contract_file), self.schema
        )
        self.blocked_row_matcher = BlockedRowMatcher(project)
        self.admitted_batches: list[AdmittedBatch] = []
        self.data_docs_directory = project.paths.reports / "data_docs"
        if retyped_columns := find_retyped_columns(self.contract, self.schema):
            raise SettingsError(
                f"the type of column {retyped_columns[0]!r} differs between oddmill.yaml and"
                " contract.json; run `oddmill contract update` to record the change",
                code="column_type_changed",
            )
        self.cache_key_inputs = [
            self.contract,
            self.schema.model_dump(),
            self.settings.validation.max_quarantined,
            hash_modules("oddmill.validation"),
        ]

    @cached_property
    def champion(self) -> Scorer | None:
        versions = self.versions
        return versions.load_scorer() if versions.ledger.get_state().champion else None

    def check_batch(self, batch: Batch, decision: BatchDetails | None) -> tuple[BatchCheck, Ranges]:
        """Return the check of `batch` and the row ranges to exclude if it is admitted.

        `decision` is its latest ledger decision. Without one, a valid batch is screened.
        """
        make_check = partial(BatchCheck, id=batch.id, origin=batch.origin, rows=batch.row_count)
        if decision and decision.status == "excluded":
            return make_check(status="excluded", reasons=[decision.reason]), []
        if batch.fault:
            return make_check(status="invalid", reasons=[batch.fault]), []
        result = self._check_contract_cached(batch)
        ranges = result["quarantined"]
        make_check = partial(
            make_check,
            expectations=result["checked"],
            quarantined=sum(stop - start for start, stop in ranges),
        )
        # An acceptance covers the partitions that existed then, not later errors in the batch.
        is_accepted = decision is not None and decision.status == "accepted"
        accepted_digests = set(decision.partitions) if decision else set()
        is_waived = is_accepted and {part.sha256 for part in batch.parts} <= accepted_digests
        if result["failures"] and not is_waived:
            return make_check(status="invalid", reasons=result["failures"]), []
        is_repeated, blocked = self.blocked_row_matcher.find_repeated_rows(batch)
        is_excluded = is_repeated | ranges_to_mask(ranges, batch.row_count)
        if blocked and not is_excluded.all():
            logger.info(
                f"  {is_repeated.sum():,} rows of {batch.origin} repeat batch {blocked.name}"
            )
            ranges = mask_to_ranges(is_excluded)
        elif blocked and not is_accepted:
            reasons = [f"its rows repeat those of batch {blocked.name}"]
            check = make_check(status=blocked.status, code="repeats_blocked_batch", reasons=reasons)
            return check, []
        decision = decision or self._screen_batch(batch, ranges)
        check = make_check(status=decision.status, code=decision.code, reasons=[decision.reason])
        return check, ranges

    def _screen_batch(self, batch: Batch, excluded_ranges: Ranges) -> BatchDetails:
        """Screen `batch` with the champion, and record the decision in the ledger."""
        code = None
        reason = "there was no champion to screen it"
        if self.champion:
            admitted = AdmittedBatch(**batch.model_dump(), left_out=excluded_ranges)
            rows = select_screening_rows(self.store, admitted, self.schema)
            is_sample = batch.row_count > SAMPLE_ROWS
            code, reason = screen_batch(
                self.champion, rows, self._sample_reference(), self.settings.validation, is_sample
            )
            if self.schema.per and not code:
                screen_segments(self.versions, admitted)
        details = make_batch_details(batch, "held" if code else "admitted", reason, code)
        record_batch_decision(self.versions.ledger, batch.id, details)
        return details

    def _sample_reference(self) -> pd.DataFrame:
        if not self.schema.traits.has_independent_rows:
            return pd.DataFrame()
        # If the source replaced every earlier batch, the champion's training batches are used.
        batches = (
            self.admitted_batches or self.versions.get_active_version().read_admitted_data().batches
        )
        return sample_reference_rows(self.store, batches[-_MAX_REFERENCE_BATCHES:], self.schema)

    def _check_contract_cached(self, batch: Batch) -> dict[str, Any]:
        """Recheck `batch` only if it or `cache_key_inputs` changed, or its page is missing."""
        cache_path = self.project.paths.state / "checks" / f"{batch.id}.json"
        page_path = self.data_docs_directory / f"{batch.id}.html"
        if not page_path.exists():
            cache_path.unlink(missing_ok=True)
        digest = hash_json([batch.digest, self.cache_key_inputs])
        return get_or_compute_json(
            cache_path, digest, partial(self._check_contract, batch, page_path)
        )

    def _check_contract(self, batch: Batch, page_path: Path) -> dict[str, Any]:
        """Validate `batch`, and write its Data Docs page and its quarantine report."""
        from oddmill.validation.expectations import validate_rows

        rows = self.store.sample_batch(batch)
        max_quarantined = self.settings.validation.max_quarantined
        is_sample = len(rows) < batch.row_count
        iter_all_rows = partial(self.store.iter_chunks, batch, ()) if is_sample else None
        title = f"batch {batch.id} ({batch.origin})"
        result = self.tasks.executor.run_task(
            f"check batch {batch.id}",
            lambda: validate_rows(
                rows, self.schema, self.contract, max_quarantined, page_path, title, iter_all_rows
            ),
        )
        write_quarantine_report(
            _get_quarantine_report_path(self.project, batch.id),
            self.store,
            batch,
            result.quarantine_mask,
            result.quarantine_reasons,
        )
        return {
            "checked": result.expectation_count,
            "failures": result.failures,
            "quarantined": mask_to_ranges(result.quarantine_mask),
        }
