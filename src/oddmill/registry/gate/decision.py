"""The gate: a pure function from evidence to a verdict."""

from oddmill.registry.ledger.evidence import Comparison, Evidence, GateAction, GateCheck, Verdict
from oddmill.settings import GateSettings
from oddmill.validation.alarm_budget import is_significant_excess

_EXPORT_TOLERANCE = 1e-2
# A challenger that only ties on known types must still detect unknown ones.
_MAX_SYNTHETIC_LOSS = 0.05
# Of two sound methods, the better one on synthetic anomalies is often worse on real ones.
_MIN_METHOD_LEAD = 0.05


def compute_verdict(evidence: Evidence, policy: GateSettings) -> Verdict:
    """Return the action of the first matching rule. A regression turns a promotion into a hold."""
    checks = _run_checks(evidence, policy)
    action, code, reason = _apply_rules(evidence, policy, checks)
    if evidence.regressions and action in ("promote", "hold"):
        action = "hold"
        code = evidence.regressions[0].code
        reason = "; ".join(regression.message for regression in evidence.regressions)
    return Verdict(action=action, code=code, reason=reason, checks=checks)


def _run_checks(evidence: Evidence, policy: GateSettings) -> list[GateCheck]:
    alarm_count = evidence.false_alarms
    normal_count = evidence.known_normals
    budget = evidence.false_alarm_rate
    limit = policy.false_alarm_factor * budget
    exceeds_budget = is_significant_excess(
        alarm_count, normal_count, limit, 1 - policy.confidence, evidence.dependence
    )
    return [
        GateCheck(name="finite", passed=evidence.finite, failure="its scores are not finite"),
        GateCheck(
            name="spread", passed=evidence.spread > 1e-6, failure="its scores have no spread"
        ),
        GateCheck(
            name="export",
            passed=evidence.export_gap <= _EXPORT_TOLERANCE,
            failure=f"its exported scores differ from training's by {evidence.export_gap:.2g}",
        ),
        GateCheck(
            name="false alarms",
            passed=not exceeds_budget,
            failure=(
                f"it flags {alarm_count} of {normal_count} known normal rows, against a budget of"
                f" {budget:.2%}"
            ),
        ),
    ]


def _apply_rules(
    evidence: Evidence, policy: GateSettings, checks: list[GateCheck]
) -> tuple[GateAction, str, str]:
    if failures := [check.failure for check in checks if not check.passed]:
        return "reject", "failed_check", " and ".join(failures)
    if evidence.pooled is not None:
        return _compare_with_pooled(evidence, policy)
    if evidence.champion is None:
        return "promote", "first_champion", "there was no champion yet"
    if evidence.champion_fault:
        return "hold", "not_comparable", f"the two cannot be compared: {evidence.champion_fault}"
    changes: list[str] = []
    if evidence.newer_data:
        changes.append("newer data")
    if evidence.changed_settings:
        changes.append("changed settings")
    if evidence.same_detector and changes:
        return (
            "promote",
            "same_ranking",
            f"it ranks rows exactly as the champion does, with {' and '.join(changes)}",
        )

    known = evidence.known_anomalies
    synthetic = evidence.probes
    if known and known.difference.high < 0 and known.difference.value < -policy.margin / 4:
        return (
            "keep",
            "worse_on_known_anomalies",
            f"it does worse on known anomalies ({_format_comparison(known)})",
        )
    primary = evidence.labels or synthetic
    if primary is None:
        return (
            "hold",
            "too_few_rows",
            f"only {evidence.rows} rows are new to both, and the gate needs {policy.min_rows}",
        )
    basis = "real labels" if evidence.labels else "synthetic anomalies"
    difference = primary.difference
    summary = f"on {basis} ({_format_comparison(primary)})"
    if _is_worse(primary, policy):
        return "keep", "worse", f"it is worse {summary}"
    if evidence.changed_method and not evidence.labels and difference.low <= _MIN_METHOD_LEAD:
        return (
            "hold",
            "changed_method",
            f"it is another method, and without labels is not clearly better {summary}",
        )
    if difference.low > (0 if evidence.labels is None else policy.margin / 4):
        return "promote", "better", f"it is better {summary}"
    if synthetic and synthetic.difference.high < -_MAX_SYNTHETIC_LOSS:
        return (
            "keep",
            "worse_on_synthetic_anomalies",
            f"it is much worse at unknown kinds of anomaly ({_format_comparison(synthetic)})",
        )
    if difference.low > -policy.margin and changes:
        return "promote", "not_worse", f"it has {' and '.join(changes)} and is no worse {summary}"
    # A few inconclusive labels must not block a retrain that would pass without any.
    is_tied = difference.value > -policy.margin
    if is_tied and synthetic and synthetic.difference.low > 0 and changes == ["newer data"]:
        return (
            "promote",
            "better_on_synthetic_anomalies",
            f"it has newer data, ties {summary}, and is better on synthetic anomalies"
            f" ({_format_comparison(synthetic)})",
        )
    return "hold", "inconclusive", f"the evidence is inconclusive {summary}"


def _compare_with_pooled(evidence: Evidence, policy: GateSettings) -> tuple[GateAction, str, str]:
    """Promote a segment's first detector, unless the pooled one is significantly better on it."""
    pooled = f"the pooled version {evidence.pooled}"
    comparison = evidence.labels or evidence.probes
    if comparison is None:
        return (
            "promote",
            "first_segment_champion",
            f"it is the site's first, with too few rows to compare it with {pooled}",
        )
    for candidate in filter(None, (evidence.known_anomalies, comparison)):
        if _is_worse(candidate, policy):
            return (
                "keep",
                "worse_than_pooled",
                f"it is worse than {pooled} ({_format_comparison(candidate)})",
            )
    return (
        "promote",
        "first_segment_champion",
        f"it is the site's first, and no worse than {pooled} ({_format_comparison(comparison)})",
    )


def _is_worse(comparison: Comparison, policy: GateSettings) -> bool:
    return comparison.difference.high < 0 and comparison.difference.low <= -policy.margin


def _format_comparison(comparison: Comparison) -> str:
    difference = comparison.difference
    return (
        f"AUROC {100 * comparison.challenger:.1f} against {100 * comparison.champion:.1f}; "
        f"the difference lies between {100 * difference.low:+.1f} and {100 * difference.high:+.1f}"
    )
