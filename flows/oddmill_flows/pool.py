"""Runs flows in a Prefect work pool, whose workers need no copy of the project."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import flow, get_client
from prefect.client.schemas import filters
from prefect.client.schemas.objects import ConcurrencyLimitConfig, FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from oddmill.errors import ServiceError, SettingsError, StateError
from oddmill.pipeline.graph import STAGES
from oddmill.polling import poll_until
from oddmill.project.context import Project
from oddmill_flows import monitor as monitoring
from oddmill_flows import retrain as retraining
from oddmill_flows.config_bundle import download_config_bundle, upload_config_bundle
from oddmill_flows.notify import notify_on_failure
from oddmill_flows.records import get_project_tag, wait_for_task_records
from oddmill_flows.remote import CLIENT_SETTINGS
from oddmill_flows.schedule import format_schedule

logger = logging.getLogger("oddmill")

_POLL_SECONDS = 1
_NO_WORKER_TIMEOUT_SECONDS = 90
_LOG_PAGE_SIZE = 200
_WORKER_SETTINGS = CLIENT_SETTINGS | {"LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO"}


@flow(name="retrain")
def retrain(storage: str, settings: str) -> None:
    """Ingest, validate, pretrain, fit, evaluate, register and promote."""
    retraining.retrain.fn(_prepare_project_directory(storage, settings), unattended=True)


@flow(name="monitor")
def monitor(storage: str, settings: str) -> None:
    """Check the champion's recent predictions."""
    monitoring.monitor.fn(_prepare_project_directory(storage, settings), unattended=True)


def _prepare_project_directory(storage_url: str, bundle_key: str) -> str:
    # Until the bundle is downloaded, only the project name and the webhook are known.
    with notify_on_failure(Project(Path(bundle_key.partition("/")[0])), "starting a run"):
        return str(download_config_bundle(storage_url, bundle_key).root)


def schedule_in_pool(project: Project, schedule: dict[str, str]) -> None:
    """Deploy both flows to the work pool, with `schedule` and the current settings."""
    for pool_flow, key in ((retrain, "cron"), (monitor, "monitor_cron")):
        cron = Cron(schedule[key], timezone=schedule["timezone"], slug="oddmill")
        _deploy_flow(project, pool_flow, cron)
        logger.info(format_schedule(schedule, key, pool_flow.name))
    logger.info(f"The workers of the pool {project.services.work_pool} now follow this schedule.")


def run_in_pool(project: Project) -> list[str]:
    """Run the retraining flow in the work pool, and return the names of the executed stages.

    The run uses the current settings. Scheduled runs keep those of their deployment.

    Raises:
        SettingsError: The work pool does not exist.
        ServiceError: No worker executes the run.
        StateError: The run failed.
    """
    parameters = _build_flow_parameters(project)
    run = run_deployment(
        _deploy_flow(project, retrain), parameters=parameters, timeout=0, as_subflow=False
    )
    logger.info(f"Run {run.name} was submitted to the work pool; Ctrl-C leaves it running there.")
    run = _wait_for_flow_run(project, run)
    if not (run.state and run.state.is_completed()):
        reason = (run.state and run.state.message) or "it was stopped"
        raise StateError(
            f"run {run.name} failed: {reason.rpartition('exception: ')[2]}", code="run_failed"
        )
    stage_names = [stage.name for stage in STAGES]
    run_filter = filters.FlowRunFilter(id={"any_": [run.id]})
    stage_filter = filters.TaskRunFilter(name={"any_": stage_names})
    with get_client(sync_client=True) as client:
        task_runs = client.read_task_runs(flow_run_filter=run_filter)
        wait_for_task_records(project, [task_run.id for task_run in task_runs])
        stage_runs = client.read_task_runs(flow_run_filter=run_filter, task_run_filter=stage_filter)
    completed = {task_run.name for task_run in stage_runs if task_run.state_name == "Completed"}
    return [name for name in stage_names if name in completed]


def _wait_for_flow_run(project: Project, run: FlowRun) -> FlowRun:
    """Relay the log of `run` until it ends, and return it with its final state."""
    log_filter = filters.LogFilter(flow_run_id={"any_": [run.id]})
    log_offset = 0
    last_active_time = time.monotonic()

    def relay_logs() -> None:
        nonlocal log_offset
        while records := client.read_logs(log_filter, _LOG_PAGE_SIZE, log_offset):
            log_offset += len(records)
            for record in records:
                if record.name == "oddmill":
                    logger.info(record.message)

    def poll_run() -> bool:
        nonlocal run, last_active_time
        run = client.read_flow_run(run.id)
        if run.state and run.state.is_final():
            return True
        relay_logs()
        # A running flow holds the run lock, unless its worker was killed.
        if project.locks.is_held("run") or _is_queued_in_ready_pool(client, run):
            last_active_time = time.monotonic()
        elif time.monotonic() > last_active_time + _NO_WORKER_TIMEOUT_SECONDS:
            raise ServiceError(
                f"no worker of the pool {run.work_pool_name!r} is executing run {run.name};"
                " start one, or use `oddmill run --here`",
                code="no_worker",
            )
        return False

    with get_client(sync_client=True) as client:
        poll_until(poll_run, _POLL_SECONDS)
        # The last log records may be stored shortly after the final state.
        time.sleep(_POLL_SECONDS)
        relay_logs()
    return run


def _is_queued_in_ready_pool(client: Any, run: FlowRun) -> bool:
    is_running = run.state and run.state.is_running()
    return not is_running and client.read_work_pool(run.work_pool_name).status == "READY"


def _build_flow_parameters(project: Project) -> dict[str, Any]:
    return {"storage": project.services.storage, "settings": upload_config_bundle(project)}


def _deploy_flow(project: Project, pool_flow: Any, schedule: Any = None) -> UUID:
    """Return the deployment id. Without `schedule`, an existing deployment is not modified."""
    pool_name = project.services.work_pool or ""
    deployment_name = project.settings.name
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(pool_name)
        except ObjectNotFound:
            raise SettingsError(
                f"services.work_pool: Prefect has no pool {pool_name!r}; create it with `prefect"
                f" worker start --pool {pool_name} --type process`",
                code="unknown_work_pool",
            ) from None
        with suppress(ObjectNotFound):
            deployment = client.read_deployment_by_name(f"{pool_flow.name}/{deployment_name}")
            if schedule is None and deployment.work_pool_name == pool_name:
                return deployment.id
    return pool_flow.to_deployment(
        deployment_name,
        schedule=schedule,
        parameters=_build_flow_parameters(project),
        tags=[get_project_tag(project)],
        work_pool_name=pool_name,
        job_variables={"env": {f"PREFECT_{key}": value for key, value in _WORKER_SETTINGS.items()}},
        # One run executes and one waits. The waiting run subsumes all that are cancelled.
        concurrency_limit=ConcurrencyLimitConfig(limit=2, collision_strategy="CANCEL_NEW"),
        entrypoint_type=EntrypointType.MODULE_PATH,
    ).apply()
