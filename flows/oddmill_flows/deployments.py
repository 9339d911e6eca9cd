"""Prefect deployments of the two flows, and the runner that executes them one at a time."""

import asyncio
import logging
import signal
from datetime import UTC, datetime
from uuid import UUID

from prefect import get_client
from prefect.client.schemas import filters
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.states import Cancelled
from prefect.types.entrypoint import EntrypointType

from oddmill.project.context import Project
from oddmill_flows.monitor import monitor
from oddmill_flows.records import get_project_tag, mark_crashed_flow_runs
from oddmill_flows.retrain import retrain
from oddmill_flows.schedule import format_schedule

logger = logging.getLogger("oddmill")

_POLL_SECONDS = 2


def serve_deployments(project: Project, schedule: dict[str, str]) -> None:
    """Deploy both flows with `schedule`, and execute their runs until SIGINT or SIGTERM.

    The schedules stay active afterwards, so a missed run executes at the next start.
    """
    for flow in (retrain, monitor):
        mark_crashed_flow_runs(project, flow.name, scheduled=True)
    asyncio.run(_run_deployments(project, schedule))


async def _run_deployments(project: Project, schedule: dict[str, str]) -> None:
    runner = Runner(
        "oddmill", query_seconds=_POLL_SECONDS, prefetch_seconds=0, limit=1, pause_on_shutdown=False
    )
    deployment_ids: list[UUID] = []
    stop_event = asyncio.Event()
    _install_stop_handlers(stop_event)
    for flow, key in ((retrain, "cron"), (monitor, "monitor_cron")):
        deployment = await flow.ato_deployment(
            project.settings.name,
            schedule=Cron(schedule[key], timezone=schedule["timezone"], slug="oddmill"),
            parameters={"project": str(project.root), "unattended": True},
            tags=[get_project_tag(project)],
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        deployment_ids.append(await runner.aadd_deployment(deployment))
        logger.info(format_schedule(schedule, key, flow.name))

    await _cancel_superseded_runs(project, deployment_ids)
    if stop_event.is_set():
        return
    runner_task = asyncio.create_task(runner.start())
    await asyncio.sleep(0)
    # The runner has replaced the signal handlers.
    _install_stop_handlers(stop_event)
    stop_task = asyncio.create_task(stop_event.wait())
    while True:
        completed_tasks, _ = await asyncio.wait(
            [runner_task, stop_task], timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED
        )
        if completed_tasks:
            break
        await _cancel_superseded_runs(project, deployment_ids)
    if not runner_task.done():
        await runner.astop()
    await runner_task


def _install_stop_handlers(stop_event: asyncio.Event) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)


async def _cancel_superseded_runs(project: Project, deployment_ids: list[UUID]) -> None:
    """Cancel each deployment's overdue runs except the newest, which subsumes the others."""
    overdue_filter = filters.FlowRunFilter(
        state={"type": {"any_": [StateType.SCHEDULED]}},
        expected_start_time={"before_": datetime.now(UTC)},
    )
    async with get_client() as client:
        for deployment_id in deployment_ids:
            runs = await client.read_flow_runs(
                deployment_filter=filters.DeploymentFilter(id={"any_": [deployment_id]}),
                flow_run_filter=overdue_filter,
                sort=FlowRunSort.EXPECTED_START_TIME_DESC,
            )
            # In a copied project, an overdue run still refers to the original directory.
            keeps_newest = runs and runs[0].parameters["project"] == str(project.root)
            for run in runs[1:] if keeps_newest else runs:
                state = Cancelled(name="Skipped", message="Superseded by a later run.")
                await client.set_flow_run_state(run.id, state, force=True)
