"""The retraining flow: every stage, encoder and candidate is a recorded task."""

from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.context import FlowRunContext
from prefect.states import Completed

from oddmill.pipeline.graph import STAGES, Stage
from oddmill.pipeline.run import PipelineRun
from oddmill.registry.ledger.formatting import describe_pending_decisions
from oddmill.registry.ledger.store import Ledger
from oddmill_flows.executors import open_cluster_executor
from oddmill_flows.notify import notify_on_failure, send_notification
from oddmill_flows.prepared import get_or_create_run
from oddmill_flows.records import mark_crashed_flow_runs
from oddmill_flows.reviews import commit_annotations
from oddmill_flows.run_status import track_run_status, update_run_status
from oddmill_flows.tasks import PrefectExecutor, run_as_task


@flow(name="retrain")
def retrain(project: str, unattended: bool = False) -> None:
    """Ingest, validate, pretrain, fit, evaluate, register and promote."""
    run = get_or_create_run(Path(project))
    run.tasks.flow_run_id = str(FlowRunContext.get().flow_run.id)
    with (
        notify_on_failure(run.project, "retraining"),
        track_run_status(run.project),
        run.lock_project(),
    ):
        commit_annotations(run.project)
        # A run that crashed in another project directory left no marker file in this one.
        if run.previous_run_crashed or run.project.services.is_shared:
            mark_crashed_flow_runs(run.project, retrain.name, current_run_id=run.tasks.flow_run_id)
            run.clean_up_after_crash()
        ledger = Ledger(run.project)
        start_seq = ledger.read_database_head().seq
        retry_seconds = run.project.settings.retry_seconds if unattended else ()
        with (
            run.mark_in_progress(),
            run.tasks.track_run(),
            open_cluster_executor(run.project) as cluster_executor,
        ):
            run.tasks.executor = cluster_executor or PrefectExecutor()
            for stage in STAGES:
                run_as_task(stage.name, partial(_run_stage, run, stage), retry_seconds)
        new_entries = ledger.all_segments.find_entries_after(start_seq)
        if decisions := describe_pending_decisions(new_entries):
            send_notification(run.project, "a manual decision is pending", "\n".join(decisions))


def _run_stage(run: PipelineRun, stage: Stage) -> Any:
    """Return the Prefect state `Skipped` if `stage` is up to date, otherwise None."""
    update_run_status(run.project, stage=stage.name)
    if run.run_stage_if_stale(stage):
        return None
    return Completed(name="Skipped", message="Its inputs are unchanged.")
