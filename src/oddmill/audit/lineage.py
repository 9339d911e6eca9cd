"""Traces a version back to its decision, evaluation, settings, code and data."""

from datetime import datetime
from typing import Any

from oddmill.audit.status import summarize_entry
from oddmill.errors import IntegrityError, StateError
from oddmill.registry.ledger.entries import Entry, EntryKind
from oddmill.registry.ledger.store import format_timestamp
from oddmill.registry.versions import Version, VersionRegistry

DECISION_KINDS: tuple[EntryKind, ...] = ("verdict", "promote", "approve", "rollback", "retire")


def get_lineage_at(versions: VersionRegistry, time: datetime) -> dict[str, Any]:
    """Return the lineage of the champion at `time`. Raises `StateError` if there was none."""
    versions.ledger.verify_head()
    entry = versions.ledger.get_entry_as_of(time)
    state = entry.body.state if entry else None
    if state is None or state.champion is None or state.champion_entry_seq is None:
        if versions.ledger.segment:
            return get_lineage_at(versions.for_segment(""), time)
        raise StateError(f"there was no champion at {format_timestamp(time)}", code="no_champion")
    return {"at": format_timestamp(time)} | get_version_lineage(
        versions, state.champion, versions.ledger.get_entry(state.champion_entry_seq)
    )


def get_version_lineage(
    versions: VersionRegistry, number: int | None, decision: Entry | None = None
) -> dict[str, Any]:
    """Return the lineage of version `number`, or of the champion for None.

    `decision` is the entry to show as its main decision, by default the latest.

    Raises:
        IntegrityError: A recorded file does not match its digest in the ledger.
    """
    versions = versions.for_version(number)
    state = versions.ledger.get_state()
    version = versions.get_active_version() if number is None else versions.get_version(number)
    registration = version.registration
    is_retired = versions.is_retired(version.number)
    decisions = versions.ledger.find_entries(*DECISION_KINDS, subject=version.number, limit=20)
    roles = {state.challenger: "challenger", state.champion: "champion"}
    main_decision = decision or next((e for e in decisions if e.body.kind != "retire"), None)
    lineage = {
        "version": version.number,
        "status": "retired" if is_retired else roles.get(version.number, "not serving"),
        "registered": {
            "at": version.entry.body.at,
            "actor": version.entry.body.actor,
            "seq": version.entry.seq,
        },
        "decision": summarize_entry(main_decision) if main_decision else None,
        "decisions": [summarize_entry(entry) for entry in reversed(decisions)],
        "model": {
            "candidate": registration.candidate,
            "sha256": registration.scorer,
            "uri": f"models:/{registration.name}/{version.number}",
            "path": registration.path,
        },
        "runs": {"mlflow": registration.mlflow_run, "prefect": registration.prefect_run},
        "digests": registration.model_dump(include={"data", "settings", "code"}),
    } | ({"site": version.segment} if version.segment else {})
    try:
        return lineage | _read_recorded_lineage(version)
    except IntegrityError:
        if is_retired and not any(version.directory.rglob("*.json")):
            return lineage
        raise


def _read_recorded_lineage(version: Version) -> dict[str, Any]:
    admitted = version.read_admitted_data()
    settings = version.read_record("settings")
    environment = version.read_record("environment")
    return {
        "evaluation": version.read_record("evaluation"),
        "validation": version.read_record("validation"),
        "settings": settings,
        "seed": settings["seed"],
        "packages": environment.pop("packages"),
        "code": environment,
        "data": {
            "source": settings["data"]["source"],
            "rows": admitted.row_count,
            "partitions": [
                {
                    "batch": batch.id,
                    "origin": batch.origin,
                    "file": part.file_name,
                    "rows": part.current_row_count,
                    "sha256": part.sha256,
                    "dvc_md5": part.md5,
                }
                | ({"packs": [pack.file_name for pack in part.packs]} if part.packs else {})
                for batch in admitted.batches
                for part in batch.parts
            ],
        },
    }
