"""Holds the training inputs of a rolled-back version for review, so that no run undoes it."""

from collections.abc import Iterator
from typing import Any

from oddmill.dataset.snapshot import LABELS_ORIGIN, AdmittedBatch
from oddmill.registry.batches import (
    get_batch_decisions,
    get_segment_batch_id,
    make_batch_details,
    record_batch_decision,
    update_batch_checks,
)
from oddmill.registry.ledger.details import BatchDetails, RollbackDetails
from oddmill.registry.ledger.entries import Entry
from oddmill.registry.ledger.evidence import Regression
from oddmill.registry.versions import Version, VersionRegistry


def hold_learned_batches(versions: VersionRegistry, rollback: Entry) -> None:
    """Hold each batch that the rolled-back version learned and the restored one did not.

    For a segment, only its share of each batch is held.
    """
    segment = rollback.body.model
    ledger = versions.ledger.for_segment("")
    batches = _find_learned_batches(versions, rollback)
    decisions = get_batch_decisions(ledger, list(batches))
    rolled_back = rollback.get_details(RollbackDetails).champion
    entries = []
    for batch in batches:
        name = get_segment_batch_id(batch.id, segment) if segment else batch.id
        if name in decisions and decisions[name].status in ("held", "excluded"):
            continue
        changes: dict[str, Any] = {"rollback": rollback.seq}
        if segment:
            changes |= {"origin": f"{batch.origin}, {segment}", "site": segment, "partitions": []}
        reason = f"version {rolled_back} learned it and was rolled back"
        details = make_batch_details(batch, "held", reason, "rollback").model_copy(update=changes)
        entries.append(record_batch_decision(ledger, name, details))
    update_batch_checks(versions.project, entries)


def release_learned_batches(versions: VersionRegistry, number: int) -> None:
    """Accept the batches that a rollback of version `number` held, once a user restores it."""
    ledger = versions.ledger.for_segment("")
    entries = []
    for name in ledger.get_state().held:
        details = ledger.find_entries("batch", subject=name, limit=1)[0].get_details(BatchDetails)
        rollback = details.rollback
        if rollback and ledger.get_entry(rollback).get_details(RollbackDetails).champion == number:
            reason = f"version {number} learned it and was promoted again"
            changes = {"status": "accepted", "reason": reason, "code": None, "rollback": None}
            entries.append(record_batch_decision(ledger, name, details.model_copy(update=changes)))
    if entries:
        update_batch_checks(versions.project, entries)


def find_undone_decisions(
    versions: VersionRegistry, challenger: Version, sampled_batch_ids: set[str]
) -> Iterator[Regression]:
    """Yield what `challenger` shares with a version rolled back since the last approval.

    `sampled_batch_ids` are the admitted batches that contain rows of its segment. A batch stays
    admitted when only one segment's share of it is held.
    """
    ledger = versions.ledger
    approvals = ledger.find_entries("promote", "approve", limit=1)
    learned_ids = challenger.read_admitted_data().training_batch_ids
    if challenger.segment:
        learned_ids &= sampled_batch_ids
    for rollback in ledger.find_entries("rollback"):
        if approvals and approvals[0].seq > rollback.seq:
            return
        rolled_back = versions.get_version(rollback.get_details(RollbackDetails).champion)
        if cause := _find_shared_cause(versions, challenger, rollback, learned_ids):
            message = f"it shares {cause} with version {rolled_back.number}, which was rolled back"
            yield Regression(code="rollback", version=rolled_back.number, message=message)
            return


def _find_shared_cause(
    versions: VersionRegistry, challenger: Version, rollback: Entry, learned_ids: set[str]
) -> str | None:
    if rollback.get_details(RollbackDetails).to_pooled:
        return "its site"
    rolled_back = versions.get_version(rollback.get_details(RollbackDetails).champion)
    restored = versions.get_version(int(rollback.body.subject))
    if (
        challenger.registration.settings
        == rolled_back.registration.settings
        != restored.registration.settings
    ):
        return "its settings"
    ledger = versions.ledger.for_segment("")
    if any(
        restored.entry.seq < entry.seq < rolled_back.entry.seq
        for entry in ledger.find_entries("label")
    ):
        return "labels"
    # A run may have trained before the batches were held, or a crash may have prevented that.
    shared_ids = learned_ids & {batch.id for batch in _find_learned_batches(versions, rollback)}
    segment = rollback.body.model
    names = {
        get_segment_batch_id(batch_id, segment) if segment else batch_id for batch_id in shared_ids
    }
    decisions = {
        entry.body.subject: entry for entry in ledger.find_entries_by_subjects(names, "batch")
    }
    for name in sorted(names):
        entry = decisions.get(name)
        if (
            not entry
            or entry.seq < rollback.seq
            or entry.get_details(BatchDetails).status != "accepted"
        ):
            return f"batch {name}"
    return None


def _find_learned_batches(versions: VersionRegistry, rollback: Entry) -> list[AdmittedBatch]:
    if rollback.get_details(RollbackDetails).to_pooled:
        return []
    rolled_back = versions.get_version(rollback.get_details(RollbackDetails).champion)
    restored = versions.get_version(int(rollback.body.subject))
    # `gc` may have deleted the record of a retired version.
    if versions.is_retired(rolled_back.number) or versions.is_retired(restored.number):
        return []
    restored_ids = restored.read_admitted_data().training_batch_ids
    return [
        batch
        for batch in rolled_back.read_admitted_data().batches
        if batch.id not in restored_ids and batch.origin != LABELS_ORIGIN
    ]
