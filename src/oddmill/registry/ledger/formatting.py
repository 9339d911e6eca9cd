"""Formats ledger entries as sentences for the command line and the console."""

from typing import Any

from oddmill.registry.ledger.details import ReasonDetails
from oddmill.registry.ledger.entries import (
    ApprovalBody,
    BatchBody,
    ContractBody,
    EnrollmentBody,
    Entry,
    EntryBody,
    LabelBody,
    RegistrationBody,
    RetirementBody,
    RollbackBody,
    VerdictBody,
)

PATTERN_HINT = "Patterns count as normal. If one is not: `oddmill label --pattern ID --as TYPE`."


def format_pattern(pattern: dict[str, Any]) -> str:
    return f"{pattern['id']} recurs in {pattern['share']:.1%} of the rows: {pattern['description']}"


def format_entry(body: EntryBody) -> str:
    """Return a one-sentence summary of `body`, prefixed with its segment if it has one."""
    prefix = f"[{body.model}] " if body.model else ""
    return prefix + _format_summary(body)


def _format_summary(body: EntryBody) -> str:
    subject = body.subject
    reason = body.details.reason if isinstance(body.details, ReasonDetails) else ""
    suffix = f": {reason}." if reason else "."
    match body:
        case EnrollmentBody():
            return f"Key {subject} is enrolled for {body.actor}."
        case ContractBody(details=contract):
            return f"The contract is updated (changes: {len(contract.changes)}){suffix}"
        case BatchBody(details=batch):
            return (
                f"Batch {subject} ({batch.origin}, {batch.rows:,} rows) is {batch.status}{suffix}"
            )
        case LabelBody(details=labels):
            return (
                f"Labels are recorded for {labels.rows} rows, {labels.anomalies} of them anomalies"
                f"{_format_types(labels.types)}{suffix}"
            )
        case RegistrationBody(details=registration):
            return f"Version {subject} is registered ({registration.candidate})."
        case VerdictBody():
            return f"Version {subject} {_format_action(body)}{suffix}"
        case ApprovalBody():
            return f"Version {subject} is approved, and is the new champion{suffix}"
        case RollbackBody(details=rollback):
            restored = (
                "the pooled detector serves instead"
                if rollback.to_pooled
                else f"version {subject} is champion again"
            )
            return f"Version {rollback.champion} is rolled back, and {restored}{suffix}"
        case RetirementBody():
            return f"Version {subject} is retired{suffix}"


def _format_action(body: VerdictBody) -> str:
    previous = body.details.champion
    fallback = "the pooled detector serves" if body.model else "there is no champion"
    outcome = f"version {previous} stays champion" if previous else fallback
    action = {
        "promote": "is the new champion" + (f" in place of version {previous}" if previous else ""),
        "keep": f"lost, and {outcome}",
        "reject": f"is rejected, and {outcome}",
        "hold": f"is held as challenger, and {outcome}",
        "await approval": f"awaits approval, and {outcome}",
    }[body.details.action]
    if body.details.override:
        return f"{action}, overriding the gate"
    return f"{action}, manually" if body.kind == "promote" else action


def _format_types(counts: dict[str, int] | None) -> str:
    return f" ({', '.join(f'{name}: {n:,}' for name, n in counts.items())})" if counts else ""


def describe_next_steps(body: EntryBody) -> list[str]:
    """Return the follow-up advice and the budget warning for `body`, where they apply."""
    return list(filter(None, [describe_next_step(body), describe_budget_excess(body)]))


def describe_budget_excess(body: EntryBody) -> str:
    """Return a warning if this verdict leaves a champion in place that is over its alarm budget."""
    if not isinstance(body, VerdictBody):
        return ""
    evidence = body.details.evidence
    champion = evidence.champion
    if not evidence.champion_over_budget or body.state.champion != champion or not champion:
        return ""
    return (
        f"Version {champion} stays champion, but flags {evidence.alarm_rates[str(champion)]:.1%}"
        f" of the newest held-out rows, against a budget of {evidence.false_alarm_rate:.2%}."
        f" Review its alarms, or compare it with version {body.subject}."
    )


def describe_next_step(body: EntryBody) -> str:
    """Return the command that follows up on `body`, or the alarm rates after a promotion."""
    if body.kind == "rollback":
        return "Batches that only that version was trained on are now held; see `oddmill status`."
    if not isinstance(body, VerdictBody):
        return ""
    action = body.details.action
    evidence = body.details.evidence
    if action == "await approval":
        return f"Someone else can now run `oddmill approve {body.subject}`."
    if action == "hold":
        return f"`oddmill promote {body.subject} --reason TEXT` promotes it anyway."
    baseline = evidence.baseline_version
    rates = evidence.alarm_rates
    if action == "promote" and {str(baseline), body.subject} <= rates.keys():
        return (
            f"It flags {rates[body.subject]:.1%} of the newest held-out rows. Version {baseline},"
            f" the first or last manually chosen one, flags {rates[str(baseline)]:.1%}."
        )
    return ""


def describe_pending_decisions(entries: list[Entry]) -> list[str]:
    """Describe the `entries` that need a manual decision, each with its command."""
    lines = []
    for body in (entry.body for entry in entries):
        if body.kind == "batch" and body.details.status == "held":
            lines += [
                format_entry(body),
                f"Resolve it with `oddmill batch accept {body.subject}` or `exclude`.",
            ]
        elif isinstance(body, VerdictBody) and (
            body.details.action in ("hold", "await approval", "reject")
            or describe_budget_excess(body)
        ):
            lines += [format_entry(body), *describe_next_steps(body)]
    return lines
