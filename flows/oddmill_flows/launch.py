"""Runs flows from a command. The Prefect server starts only if there is work to do."""

import gc
import importlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from oddmill.errors import DiskFullError
from oddmill.io.files import write_json
from oddmill.pipeline.run import PipelineRun
from oddmill.project.context import Project
from oddmill.registry.versions import VersionRegistry
from oddmill_flows.embedded import EmbeddedServer
from oddmill_flows.prepared import prepared_run
from oddmill_flows.remote import RemoteServer, translate_prefect_errors
from oddmill_flows.reviews import commit_annotations
from oddmill_flows.run_status import track_run_status, update_run_status
from oddmill_flows.schedule import SCHEDULE_FILE, resolve_schedule

logger = logging.getLogger("oddmill")

_RETRAIN_MODULES = (
    "oddmill_flows.retrain",
    "oddmill.pipeline.stages.validate",
    "oddmill.pipeline.stages.register",
)
_NEW_DATA_MODULES = ("oddmill.validation.expectations", "oddmill.pipeline.stages.evaluate")


class FlowLauncher:
    """Runs any number of flows on one Prefect server, which starts on first use."""

    def __init__(self, project: Project, stack: ExitStack) -> None:
        self._project = project
        self._stack = stack
        self._server: EmbeddedServer | RemoteServer | None = None

    def run_retrain_flow(self) -> PipelineRun | None:
        """Run the retraining flow and return its run, or None if the project is up to date."""
        run = PipelineRun(Project.open(self._project.root))
        with track_run_status(run.project), run.lock_project():
            commit_annotations(run.project)
            if run.is_up_to_date():
                update_run_status(run.project, unchanged=True)
                return None
            extra_modules = () if run.is_source_unchanged() else _NEW_DATA_MODULES
            self.start_server(*_RETRAIN_MODULES, *extra_modules)
            from oddmill_flows.retrain import retrain
            from oddmill_flows.tasks import track_flow_run

            self._stack.callback(prepared_run.reset, prepared_run.set(run))
            with run.mark_in_progress(), track_flow_run(run.project):
                retrain(str(run.project.root))
        return run

    def run_in_pool(self) -> list[str]:
        """Run the retraining flow in the work pool, and return the names of the executed stages."""
        self.start_server()
        from oddmill_flows.pool import run_in_pool

        return run_in_pool(self._project)

    def run_monitor_flow(self, retrain: bool | None) -> dict[str, Any]:
        """Run the monitoring flow, and return its report. `retrain` overrides `monitor.retrain`."""
        # Without a champion, this raises before the server starts.
        VersionRegistry(self._project).get_active_version()
        with self._project.acquire_lock("monitor", logger.info):
            self.start_server("oddmill_flows.monitor")
            from oddmill_flows.monitor import monitor
            from oddmill_flows.records import mark_crashed_flow_runs
            from oddmill_flows.tasks import track_flow_run

            mark_crashed_flow_runs(self._project, monitor.name)
            with track_flow_run(self._project):
                return monitor(str(self._project.root), retrain)

    def start_server(
        self, *modules: str, ui_port: int | None = None
    ) -> EmbeddedServer | RemoteServer:
        """Connect to the remote server or start the embedded one, importing `modules` meanwhile."""
        project = self._project
        if self._server is None:
            # Two servers may share the database, but only one at a time may migrate it.
            with project.acquire_lock("prefect"):
                if address := project.services.get_server_url("prefect"):
                    self._server = RemoteServer(project, address)
                else:
                    self._server = self._stack.enter_context(EmbeddedServer(project, ui_port))
                for module in modules:
                    importlib.import_module(module)
                self._server.wait_until_ready()
            gc.freeze()
            gc.enable()
        return self._server


@contextmanager
def open_flow_launcher(project: Project) -> Iterator[FlowLauncher]:
    """Yield a launcher, and stop its server on exit. A full disk raises `DiskFullError`."""
    with ExitStack() as stack:
        try:
            with translate_prefect_errors(project):
                yield FlowLauncher(project, stack)
        except Exception as error:
            if project.is_disk_full:
                raise DiskFullError from error
            raise


def run_on_schedule(project: Project, port: int, overrides: dict[str, str]) -> None:
    """Deploy both flows with the stored schedule, updated by `overrides`.

    Without a work pool, this executes the runs until it is interrupted. An embedded server serves
    its UI on `port`.
    """
    schedule = resolve_schedule(project, overrides)
    with project.acquire_lock("schedule", logger.info), open_flow_launcher(project) as launcher:
        server = launcher.start_server("oddmill_flows.deployments", ui_port=port)
        if isinstance(server, EmbeddedServer):
            schedule["port"] = str(port)
            logger.info(
                f"Prefect's UI for {project.settings.name} is at http://127.0.0.1:{port}; its"
                f" password is in {server.password_file}"
            )
        write_json(project.paths.state / SCHEDULE_FILE, schedule)
        if project.services.work_pool:
            from oddmill_flows.pool import schedule_in_pool

            schedule_in_pool(project, schedule)
        else:
            from oddmill_flows.deployments import serve_deployments

            serve_deployments(project, schedule)
