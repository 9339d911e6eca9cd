"""Formats a monitoring report as text."""

from typing import Any

from tabulate import tabulate

_MAX_LISTED_COLUMNS = 10


def format_monitoring_report(report: dict[str, Any]) -> str:
    """Format a `report` from `check_production`, including each segment that has an alert."""
    lines = [f"Version {report['version']}: {report['rows']:,} recent predictions."]
    if "drift" in report:
        lines += _format_tests(report)
    else:
        lines.append("That is fewer than `monitor.min_rows`, so nothing was tested.")
    if shadow := report["shadow"]:
        lines.append(
            f"Shadow:  version {shadow['version']} scored {shadow['rows']:,} of them. Both flag"
            f" {shadow['both']:,}, only the champion {shadow['champion_only']:,}, only the"
            f" challenger {shadow['challenger_only']:,}."
        )
        if shadow["examples"]:
            lines.append(
                tabulate(shadow["examples"], "keys", floatfmt=".4f", disable_numparse=[0, 1])
            )
    if segments := report.get("sites"):
        alerting = [name for name in segments if segments[name]["alerts"]]
        tested_count = sum("drift" in segment_report for segment_report in segments.values())
        lines.append(
            f"Sites:   {tested_count:,} of {len(segments):,} tested, {len(alerting):,} with alerts"
        )
        lines += [f"\n[{name}] {format_monitoring_report(segments[name])}" for name in alerting]
    return "\n".join(lines)


def _format_tests(report: dict[str, Any]) -> list[str]:
    alarm_suffix = "  ALERT" if "alarm rate" in report["alerts"] else ""
    drift_suffix = "  ALERT" if "drift" in report["alerts"] else ""
    lines = [
        (
            f"Alarms:  {report['alarm_rate']:.2%}, against a budget of {report['budget']:.2%} "
            f"({report['usual_alarm_rate']:.2%} on held-out training data){alarm_suffix}"
        ),
        (
            f"Drift:   {report['drift']['size']:.2f} on a scale of 0 to 1 (p ="
            f" {report['drift']['p_value']:.2g}){drift_suffix}"
        ),
    ]
    if report.get("columns_skipped"):
        lines.append("Columns: not compared, since the site has no alert")
    elif "unit" not in report:
        lines.append(_format_drifted_columns(report.get("moved_columns")))
    return lines


def _format_drifted_columns(columns: list[dict[str, Any]] | None) -> str:
    if columns is None:
        return "Columns: unknown, since only digests of the inputs are logged"
    lines = [
        f"{column['column']} drifted by {column['size']:.2f}: {column['then']} in training,"
        f" {column['now']} now"
        for column in columns[:_MAX_LISTED_COLUMNS]
    ]
    if len(columns) > _MAX_LISTED_COLUMNS:
        lines.append(f"and {len(columns) - _MAX_LISTED_COLUMNS} more")
    return "Columns: " + ("\n         ".join(lines) or "none drifted")
