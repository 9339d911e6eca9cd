"""The monitoring flow: check production, send new alerts, and optionally retrain."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow

from oddmill.io.files import read_json, write_json
from oddmill.monitoring.check import check_production
from oddmill.monitoring.formatting import format_monitoring_report
from oddmill.monitoring.log_sync import delete_expired_log_segments, download_recent_log
from oddmill.project.context import Project
from oddmill.registry.versions import VersionRegistry
from oddmill_flows import retrain as retraining
from oddmill_flows.notify import notify_on_failure, send_notification
from oddmill_flows.tasks import run_as_task

logger = logging.getLogger("oddmill")


@flow(name="monitor")
def monitor(project: str, retrain: bool | None = None, unattended: bool = False) -> dict[str, Any]:
    """Check the champion's recent predictions."""
    current_project = Project.open(Path(project))
    with notify_on_failure(current_project, "monitoring"):
        versions = VersionRegistry(current_project)
        if unattended and versions.ledger.get_state().champion is None:
            return {}
        delete_expired_log_segments(current_project)
        download_recent_log(current_project)
        report = run_as_task("check production", partial(check_production, versions))
        logger.info(format_monitoring_report(report))
        _notify_new_alerts(current_project, report)
        report["retrained"] = bool(report["alerts"]) and (
            current_project.settings.monitor.retrain if retrain is None else retrain
        )
    if report["retrained"]:
        retraining.retrain(project, unattended)
    return report


def _notify_new_alerts(project: Project, report: dict[str, Any]) -> None:
    """Send a persistent alert only once. A failed notification is retried at the next check."""
    path = project.paths.state / "alerts.json"
    sent_alerts = read_json(path) if path.exists() else []
    active_alerts = [f"{alert} of version {report['version']}" for alert in report["alerts"]]
    if set(active_alerts) <= set(sent_alerts) or send_notification(
        project, " and ".join(report["alerts"]), format_monitoring_report(report)
    ):
        write_json(path, active_alerts)
