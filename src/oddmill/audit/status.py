"""The status and history of a project, read from the ledger without importing slow libraries."""

import json
from datetime import datetime, time, tzinfo
from typing import Any

from oddmill.errors import OddmillError, ServiceError, SettingsError
from oddmill.project.context import Project
from oddmill.project.factories import open_mlflow_store
from oddmill.registry.aliases import find_alias_mismatches
from oddmill.registry.batches import read_batch_checks
from oddmill.registry.ledger.entries import Entry
from oddmill.registry.ledger.formatting import describe_budget_excess, format_entry
from oddmill.registry.versions import SCORER_DIRECTORY, Version, VersionRegistry


def parse_datetime(text: str, zone: tzinfo | None = None) -> datetime:
    """Parse an ISO 8601 time. Without an offset, `text` is in `zone` or else in local time.

    A date means the end of that day.

    Raises:
        SettingsError: `text` is not a valid time.
    """
    try:
        parsed = datetime.fromisoformat(text)
        if len(text) <= 10:
            parsed = datetime.combine(parsed, time.max)
        return parsed.replace(tzinfo=parsed.tzinfo or zone).astimezone()
    except ValueError, OverflowError:
        raise SettingsError(
            "a time must be like 2025-03-04, '2025-03-04 14:30' or 2025-03-04T14:30Z",
            code="invalid_time",
        ) from None


def summarize_entry(entry: Entry) -> dict[str, Any]:
    """Return `entry` as the JSON object that `history` and `lineage` print."""
    body = entry.body
    return (
        body.model_dump(include={"seq", "at", "kind", "subject", "actor"})
        | {
            "champion": body.state.champion,
            "summary": format_entry(body),
            "digest": entry.digest,
            "details": {
                key: value for key, value in body.details.to_json().items() if key != "files"
            },
        }
        | ({"site": body.model} if body.model else {})
    )


def get_project_status(project: Project, segment: str | None = None) -> dict[str, Any]:
    """Return the JSON object that `status` prints, for `segment` or the pooled detector."""
    versions = VersionRegistry(project).resolve_segment(segment)
    ledger = versions.ledger
    last_entry = versions.ledger.all_segments.get_last_entry()
    state = ledger.get_state()

    def describe_version(number: int | None, decision: Entry | None) -> dict[str, Any] | None:
        if number is None or decision is None:
            return None
        version = versions.get_version(number)
        body = decision.body
        return {
            "version": number,
            "candidate": version.registration.candidate,
            "since": body.at,
            "actor": body.actor,
            "summary": format_entry(body),
            "model_uri": f"models:/{version.registration.name}/{number}",
        } | _describe_scorer(version)

    checks = []
    warnings = []
    try:
        checks = read_batch_checks(project)
        warnings = find_alias_mismatches(versions)
    except ServiceError as error:
        # The ledger alone defines the champion, so other outages are only warnings.
        warnings = [str(error)]
    last_verdicts = ledger.find_entries("verdict", limit=1)
    budget_warnings = [
        describe_budget_excess(e.body)
        for e in last_verdicts
        if e.body.state.champion == state.champion
    ]
    warnings += filter(None, budget_warnings)
    verdicts = ledger.find_entries("verdict", "promote", subject=state.challenger or "", limit=1)
    return {
        "champion": describe_version(
            state.champion,
            ledger.get_entry(state.champion_entry_seq) if state.champion_entry_seq else None,
        ),
        "challenger": describe_version(state.challenger, verdicts[0] if verdicts else None),
        "awaits_approval": state.pending_approval_seq is not None,
        "champion_over_budget": any(budget_warnings),
        "configured_false_alarm_rate": project.settings.false_alarm_rate,
        "latest_version": state.latest,
        "batches_kept_out": [c.model_dump() for c in checks if c.status in ("held", "invalid")],
        "warnings": warnings,
        "head": last_entry.digest if last_entry else None,
        "entries": last_entry.seq if last_entry else 0,
        "tracking_uri": open_mlflow_store(project).address,
    } | ({"site": ledger.segment} if ledger.segment else _describe_segments(versions))


def _describe_scorer(version: Version) -> dict[str, Any]:
    """Return the rate that the version serves with and its patterns, if its files can be read."""
    try:
        manifest = json.loads(version.read_file(f"{SCORER_DIRECTORY}/manifest.json"))
        patterns = version.read_record("evaluation").get("patterns", [])
    except OddmillError:
        return {"false_alarm_rate": None, "patterns": []}
    # As `Calibration.reachable`, whose module would load NumPy.
    min_rate = 1 / (len(manifest["calibration"]["scores"]) + 1)
    return {
        "false_alarm_rate": max(manifest["false_alarm_rate"], min_rate),
        "patterns": [{key: p[key] for key in ("id", "share", "description")} for p in patterns],
    }


def _describe_segments(versions: VersionRegistry) -> dict[str, Any]:
    segments = {
        segment: state.model_dump(include={"champion", "challenger"})
        | {"awaits_approval": state.pending_approval_seq is not None}
        for segment, state in versions.get_segment_states().items()
    }
    return {"sites": segments} if segments else {}


def get_history(
    project: Project, limit: int | None, segment: str | None = None
) -> list[dict[str, Any]]:
    """Return the last `limit` entries of `segment`, or of all segments, oldest first."""
    ledger = VersionRegistry(project).resolve_segment(segment).ledger
    ledger = ledger if ledger.segment else ledger.all_segments
    ledger.verify_head()
    return [summarize_entry(entry) for entry in reversed(ledger.find_entries(limit=limit))]
