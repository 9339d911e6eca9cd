"""The version page: a version compared with its baseline, and promotion, approval and rollback."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import neg
from typing import Any

from starlette.responses import Response

from oddmill.audit.lineage import DECISION_KINDS
from oddmill.audit.status import summarize_entry
from oddmill.console.comparison import compare_versions
from oddmill.console.request_context import RequestContext, make_redirect
from oddmill.errors import OddmillError
from oddmill.registry.aliases import sync_aliases
from oddmill.registry.ledger.entries import Entry, State, VerdictBody
from oddmill.registry.promotion import PromotionService
from oddmill.registry.versions import VersionRegistry

_PAGE_SIZE = 8
_STATUSES_BY_ACTION = {
    "keep": "lost",
    "reject": "rejected",
    "hold": "held",
    "await approval": "held",
}


def render_version(context: RequestContext, error: OddmillError | None = None) -> Response:
    """Render the requested version, or else the challenger, the champion or the latest one."""
    console = context.console
    number = context.get_integer("number")
    versions = context.versions.for_version(number)
    state = versions.ledger.get_state()
    if number is None:
        number = state.challenger or state.champion or state.latest
    if number is None:
        return context.render_page("no_versions", refresh_seconds=5)
    version = versions.get_version(number)
    decisions = versions.ledger.find_entries_by_subjects([number], *DECISION_KINDS)
    verdicts = [entry.body for entry in decisions if isinstance(entry.body, VerdictBody)]
    verdict = verdicts[-1] if verdicts else None
    version_status = _get_version_status(number, state, decisions)

    baseline_number = state.champion
    if number == state.champion:
        baseline_number = verdict.details.champion if verdict else None
    comparison_result = None
    if version_status != "retired":
        baseline = None
        if baseline_number and not versions.is_retired(baseline_number):
            baseline = versions.get_version(baseline_number)
        comparison_result = console.jobs.get_latest_result(
            ("versions", number, baseline and baseline_number),
            lambda: compare_versions(console, versions.project, version, baseline),
        )
    monitor_report = None
    approval_request = None
    if number == state.challenger:
        if baseline_number:
            monitor_report = console.get_monitor_report(versions, state).value
        if state.pending_approval_seq:
            approval_request = versions.ledger.get_entry(state.pending_approval_seq).body
    rollback_target = None
    if version_status == "champion":
        promotions = PromotionService(context.project, version.segment)
        rollback_target = promotions.find_rollback_target(state)
    is_comparing = comparison_result and comparison_result.started_at is None
    return context.render_page(
        "versions",
        409 if error else 200,
        error=error,
        confirmation=context.get_confirmation(),
        state=state,
        version=version,
        version_status=version_status,
        baseline_number=baseline_number,
        verdict=verdict,
        decisions=[summarize_entry(entry) for entry in reversed(decisions[-_PAGE_SIZE:])],
        approval_request=approval_request,
        requires_approval=context.project.settings.gate.require_approval,
        rollback_number=rollback_target and rollback_target[0],
        comparison_result=comparison_result,
        shadow=monitor_report and monitor_report["shadow"],
        listing=_list_versions(versions, state, context.get_integer("from") or number),
        refresh_seconds=1 if is_comparing else None,
    )


def handle_action(context: RequestContext) -> Response:
    """Promote, approve or roll back. It fails if the champion changed since the page loaded."""
    number = context.get_integer("number") or 0
    segment = context.versions.for_version(number).ledger.segment
    promotions = PromotionService(context.project, segment)
    action = context.get_choice("action", ("promote", "approve", "rollback"))
    try:
        reason = context.get_reason()
        with sync_aliases(promotions.versions):
            if action == "promote":
                force = bool(context.get_text("force"))
                expected_champion = context.get_integer("champion")
                entry = promotions.promote_version(number, reason, force, expected_champion)
            elif action == "approve":
                entry = promotions.approve_promotion(number, reason)
            else:
                entry = promotions.roll_back_champion(reason, number)
    except OddmillError as error:
        return render_version(context, error)
    return make_redirect(f"/versions/{entry.body.subject}", done=entry.seq)


def _get_version_status(number: int, state: State, decisions: list[Entry]) -> str:
    """`decisions` are the ledger entries about this version, oldest first."""
    if number == state.champion:
        return "champion"
    if number == state.challenger:
        return "awaits approval" if state.pending_approval_seq else "challenger"
    if not decisions:
        return "not evaluated"
    last_decision = decisions[-1].body
    if last_decision.kind == "retire":
        return "retired"
    action = last_decision.details.action if isinstance(last_decision, VerdictBody) else ""
    return _STATUSES_BY_ACTION.get(action, "former champion")


def _list_versions(versions: VersionRegistry, state: State, number: int) -> dict[str, Any]:
    """Return the page of the segment's versions that contains `number`, newest first."""
    # Without segments the numbers are nearly contiguous, so a range avoids listing all entries.
    numbers: Sequence[int] = range(state.latest or number, 0, -1)
    if versions.project.settings.data.per:
        numbers = sorted(map(int, versions.ledger.list_subjects("register")), reverse=True)
    index = min(bisect_left(numbers, -number, key=neg), len(numbers) - 1)
    start = index // _PAGE_SIZE * _PAGE_SIZE
    entries = versions.ledger.find_entries_by_subjects(
        numbers[start : start + _PAGE_SIZE], "register", *DECISION_KINDS
    )
    rows = []
    for registration in reversed(entries):
        if registration.body.kind == "register":
            version = versions.get_version_from_entry(registration)
            decisions = [
                entry
                for entry in entries
                if entry.body.subject == registration.body.subject and entry is not registration
            ]
            rows.append((version, _get_version_status(version.number, state, decisions)))
    newer = numbers[:start][-_PAGE_SIZE:]
    older = numbers[start + _PAGE_SIZE :]
    return {"rows": rows, "newer": newer[0] if newer else 0, "older": older[0] if older else 0}
