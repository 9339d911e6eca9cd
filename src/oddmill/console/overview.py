"""The overview page: the champion, its monitoring results, the runs, and pending decisions."""

from typing import Any

from starlette.responses import Response

from oddmill.audit.status import get_history, get_project_status
from oddmill.console.request_context import RequestContext, make_redirect
from oddmill.errors import OddmillError
from oddmill.labeling.annotations import AnnotationStore
from oddmill.pipeline.graph import STAGES
from oddmill.registry.batches import resolve_batch
from oddmill.registry.ledger.store import format_timestamp
from oddmill_flows.run_status import read_run_status
from oddmill_flows.schedule import get_active_schedule, get_next_run_time

_MAX_LISTED_ENTRIES = 6


def render_overview(context: RequestContext, error: OddmillError | None = None) -> Response:
    project = context.project
    console = context.console
    state = context.versions.ledger.get_state()
    run = _get_run_status(context)
    schedule = get_active_schedule(project)
    monitoring = None
    alarm_count = 0
    if state.champion:
        monitoring = console.get_monitor_report(context.versions, state)
        if queue := console.get_review_queue(context.versions, state).value:
            annotations = AnnotationStore(project).get_by_prediction_ids(queue.prediction_ids)
            alarm_count, _ = queue.get_unreviewed_alarms(annotations, 0)
    is_busy = (run and run["state"] == "running") or (monitoring and monitoring.is_stale)
    return context.render_page(
        "overview",
        409 if error else 200,
        error=error,
        confirmation=context.get_confirmation(),
        settings=project.settings,
        status=get_project_status(project),
        monitoring=monitoring,
        alarm_count=alarm_count,
        run=run,
        stages=[stage.name for stage in STAGES],
        schedule=schedule,
        next_run=schedule and format_timestamp(get_next_run_time(schedule, "cron")),
        entries=get_history(project, _MAX_LISTED_ENTRIES)[::-1],
        refresh_seconds=1 if is_busy else 10,
    )


def handle_action(context: RequestContext) -> Response:
    """Start a run, or accept or exclude a batch."""
    action = context.get_choice("action", ("run", "accepted", "excluded"))
    if action == "run":
        context.console.subprocesses.start_run()
        return make_redirect("/")
    try:
        entry = resolve_batch(
            context.project, context.get_text("batch"), action, context.get_reason()
        )
    except OddmillError as error:
        return render_overview(context, error)
    return make_redirect("/", done=entry.seq)


def _get_run_status(context: RequestContext) -> dict[str, Any] | None:
    """A run that the console started is reported as running before it writes its status file."""
    has_run_process = context.console.subprocesses.is_running
    run = read_run_status(context.project)
    if has_run_process and not (run and run["state"] == "running"):
        return {"state": "running"}
    return run
