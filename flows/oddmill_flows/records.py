"""Keeps Prefect's records complete: waits for pending ones, and marks crashed runs."""

import time
from collections.abc import Collection
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.schemas import filters
from prefect.client.schemas.objects import StateType
from prefect.logging.handlers import APILogHandler
from prefect.states import Crashed

from oddmill.errors import DiskFullError, StateError
from oddmill.polling import poll_until
from oddmill.project.context import Project

_PAGE_SIZE = 200
_POLL_SECONDS = 0.02
_DISK_FULL_TIMEOUT_SECONDS = 2
_UNFINISHED_STATES = [StateType.PENDING, StateType.RUNNING]


def wait_for_task_records(
    project: Project, task_run_ids: Collection[UUID], timeout: float = 60
) -> None:
    """Wait until the server has stored a final state for each task run. It does so asynchronously.

    Raises:
        DiskFullError: Records are still missing, and the disk is full.
        StateError: Records are still missing after `timeout` seconds.
    """
    APILogHandler().flush()
    pending_ids = list(task_run_ids)
    start_time = time.monotonic()

    def poll_records() -> bool:
        nonlocal pending_ids
        if pending_ids:
            id_filter = filters.TaskRunFilter(id={"any_": pending_ids[:_PAGE_SIZE]})
            task_runs = client.read_task_runs(task_run_filter=id_filter)
            finished_ids = {run.id for run in task_runs if run.state and run.state.is_final()}
            pending_ids = [run_id for run_id in pending_ids if run_id not in finished_ids]
        is_overdue = time.monotonic() > start_time + _DISK_FULL_TIMEOUT_SECONDS
        if pending_ids and is_overdue and project.is_disk_full:
            raise DiskFullError
        return not pending_ids

    with get_client(sync_client=True) as client:
        if not poll_until(poll_records, _POLL_SECONDS, timeout):
            raise StateError(
                f"Prefect did not store the records of {len(pending_ids)} tasks within"
                f" {timeout:g} seconds",
                code="missing_task_records",
            )


def get_project_tag(project: Project) -> str:
    """Return the tag that identifies the project's runs on a shared server."""
    return f"oddmill:{project.settings.name}"


def mark_crashed_flow_runs(
    project: Project, flow_name: str, scheduled: bool = False, current_run_id: str | None = None
) -> None:
    """Mark the unfinished runs of `flow_name` and their tasks as crashed.

    The caller must hold the lock that these runs need, so that none of them can be active.

    Args:
        project: On a shared server, only its runs are marked.
        flow_name: `retrain` or `monitor`.
        scheduled: Selects the runs that a schedule started, instead of those that a command did.
        current_run_id: The caller's flow run, which is not marked.
    """
    crashed_state: Any = Crashed(message="The process exited before this run finished.")
    state_filter = {"type": {"any_": _UNFINISHED_STATES}}
    tag_filter = {"all_": [get_project_tag(project)]} if project.services.prefect else None
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(
            flow_filter=filters.FlowFilter(name={"any_": [flow_name]}),
            flow_run_filter=filters.FlowRunFilter(state=state_filter, tags=tag_filter),
        )
        for run in runs:
            if bool(run.parameters.get("unattended")) != scheduled or str(run.id) == current_run_id:
                continue
            task_filter = filters.TaskRunFilter(state=state_filter, flow_run_id={"any_": [run.id]})
            task_runs = client.read_task_runs(task_run_filter=task_filter)
            # A work pool's run that has not started a task may be waiting for the lock.
            if run.work_pool_name and not (task_runs and flow_name == "retrain"):
                continue
            for task_run in task_runs:
                client.set_task_run_state(task_run.id, crashed_state.fresh_copy(), force=True)
            client.set_flow_run_state(run.id, crashed_state.fresh_copy(), force=True)
