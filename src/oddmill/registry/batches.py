"""The status of each batch: validation results, and the decisions recorded in the ledger."""

from collections.abc import Sequence
from typing import Any

from oddmill.dataset.snapshot import AdmittedDataset, Batch, BatchCheck, Partition, Snapshot
from oddmill.errors import StateError
from oddmill.io.files import hash_bytes, read_json, write_json
from oddmill.project.context import Project
from oddmill.project.paths import ADMITTED_FILE, BATCH_CHECKS_FILE
from oddmill.registry.ledger.details import BatchDetails, BatchStatus, LabelDetails
from oddmill.registry.ledger.entries import Change, Entry, State
from oddmill.registry.ledger.store import Ledger
from oddmill.registry.sync import pull_state

# Between a batch's id and that of one segment's share of it.
SEGMENT_SEPARATOR = "-"


def read_latest_snapshot(project: Project) -> Snapshot:
    """Return the snapshot of the last ingestion, or an empty one."""
    pull_state(project)
    path = project.paths.snapshot_file
    return Snapshot.model_validate(read_json(path)) if path.exists() else Snapshot()


def read_admitted_data(project: Project) -> AdmittedDataset:
    """Return the data that passed validation. Raises `StateError` if there is none."""
    pull_state(project)
    if not (project.root / ADMITTED_FILE).exists():
        raise StateError(
            "no data has passed validation yet; `oddmill run` validates it", code="no_admitted_data"
        )
    return AdmittedDataset.model_validate(read_json(project.root / ADMITTED_FILE))


def read_batch_checks(project: Project) -> list[BatchCheck]:
    """Return the last validation's result for each batch, updated by later decisions."""
    pull_state(project)
    path = project.root / BATCH_CHECKS_FILE
    checks = [BatchCheck.model_validate(c) for c in read_json(path)] if path.exists() else []
    # A held batch may have been resolved on another host.
    held = Ledger(project).find_entries_by_subjects(
        [check.id for check in checks if check.status == "held"], "batch"
    )
    latest = {
        entry.body.subject: _to_check_fields(entry.get_details(BatchDetails)) for entry in held
    }
    return [check.model_copy(update=latest.get(check.id)) for check in checks]


def _to_check_fields(decision: BatchDetails) -> dict[str, Any]:
    return {"status": decision.status, "reasons": [decision.reason], "code": decision.code}


def list_label_partitions(ledger: Ledger) -> list[Partition]:
    """Return the partitions of recorded labels, oldest first."""
    return [
        entry.get_details(LabelDetails).partition
        for entry in reversed(ledger.find_entries("label"))
    ]


def get_batch_decisions(ledger: Ledger, batches: Sequence[Batch]) -> dict[str, BatchDetails]:
    """Return the latest decision on each of `batches` and on their segment shares, by id."""
    names = {batch.id for batch in batches}
    if ledger.project.settings.data.per:
        names |= {
            name
            for name in ledger.list_subjects("batch")
            if name.partition(SEGMENT_SEPARATOR)[0] in names
        }
    return {
        entry.body.subject: entry.get_details(BatchDetails)
        for entry in ledger.find_entries_by_subjects(names, "batch")
    }


def find_blocking_decisions(ledger: Ledger) -> dict[str, BatchDetails]:
    """Return the last decision on each held or excluded batch, in the source or not."""
    decisions = {
        entry.body.subject: entry.get_details(BatchDetails)
        for entry in reversed(ledger.find_entries("batch"))
    }
    return {name: d for name, d in decisions.items() if d.status in ("held", "excluded")}


def make_batch_details(
    batch: Batch, status: BatchStatus, reason: str, code: str | None = None
) -> BatchDetails:
    partitions = [part.sha256 for part in batch.parts]
    return BatchDetails(
        origin=batch.origin,
        rows=batch.row_count,
        partitions=partitions,
        status=status,
        reason=reason,
        code=code,
    )


def get_segment_batch_id(batch_id: str, segment: str) -> str:
    """Return the id of the share of batch `batch_id` that belongs to `segment`."""
    return f"{batch_id}{SEGMENT_SEPARATOR}{hash_bytes(segment.encode())[:6]}"


def record_batch_decision(ledger: Ledger, name: str, details: BatchDetails) -> Entry:
    """Append a decision on the batch, or on the segment's share of one, that has this `name`."""

    def make_change(state: State, seq: int) -> Change:
        held = [other for other in state.held if other != name]
        if details.status == "held":
            held.append(name)
        return Change("batch", name, details, state.replace(held=held))

    return ledger.append_entry(make_change)


def resolve_batch(project: Project, batch_id: str, status: BatchStatus, reason: str) -> Entry:
    """Record a user's decision on a batch or segment share, and return the ledger entry.

    Raises:
        StateError: `batch_id` is unknown, or an unreadable batch is to be accepted.
    """
    ledger = Ledger(project)
    if SEGMENT_SEPARATOR in batch_id and (
        entries := ledger.find_entries("batch", subject=batch_id, limit=1)
    ):
        details = (
            entries[0]
            .get_details(BatchDetails)
            .model_copy(update={"status": status, "reason": reason, "code": None})
        )
    else:
        details = make_batch_details(
            _find_resolvable_batch(ledger, batch_id, status), status, reason
        )
    entry = record_batch_decision(ledger, batch_id, details)
    update_batch_checks(project, [entry])
    return entry


def update_batch_checks(project: Project, decisions: list[Entry]) -> None:
    """Apply the batch entries `decisions` to the stored checks, until the next validation."""
    checks = {check.id: check.model_dump() for check in read_batch_checks(project)}
    for entry in decisions:
        body = entry.body
        details = entry.get_details(BatchDetails)
        default_check = {"id": body.subject, "origin": details.origin, "rows": details.rows}
        checks[body.subject] = checks.get(body.subject, default_check) | _to_check_fields(details)
    write_json(project.root / BATCH_CHECKS_FILE, list(checks.values()))


def _find_resolvable_batch(ledger: Ledger, batch_id: str, status: BatchStatus) -> Batch:
    batch = next(
        (b for b in read_latest_snapshot(ledger.project).batches if b.id == batch_id), None
    )
    if batch is None and status == "excluded" and batch_id in ledger.get_state().held:
        batch = Batch(id=batch_id, origin="no longer in the source")
    if batch is None:
        raise StateError(
            f"the source has no batch {batch_id!r}; see `oddmill batch list`", code="unknown_batch"
        )
    if batch.fault and status == "accepted":
        raise StateError(
            f"batch {batch_id} has no rows to accept: {batch.fault}", code="unreadable_batch"
        )
    return batch
