"""Runs the stages' tasks on an executor, and records them in one MLflow run."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from oddmill.executor import Executor, LocalExecutor, TaskFailure, TaskFunction, TaskResult
from oddmill.io.files import write_bytes
from oddmill.project.context import Project
from oddmill.project.factories import open_mlflow_store

if TYPE_CHECKING:
    from oddmill.integrations.mlflow.tracking import MetricPoint, RunTracker

type ParamsAndMetrics = tuple[dict[str, Any], list[MetricPoint]]
"""The parameters and metrics of a nested run."""

logger = logging.getLogger("oddmill")


class TrackedTasks:
    """The executor and the MLflow run of one pipeline run.

    A flow replaces `executor` with one that records Prefect tasks, and sets `flow_run_id`.
    """

    def __init__(self, project: Project) -> None:
        self.executor: Executor = LocalExecutor()
        self.flow_run_id: str | None = None
        self._project = project
        self._run_id_file = project.paths.state / "mlflow-run"

    @cached_property
    def tracker(self) -> RunTracker:
        """The MLflow run, which starts on first use."""
        from oddmill.integrations.mlflow.tracking import RunTracker

        store = open_mlflow_store(self._project)
        settings = self._project.settings
        run_id = self._run_id_file.read_text() if self._run_id_file.exists() else None
        is_active = run_id and store.find_active_runs(settings.name, [run_id])
        tracker = RunTracker(store, settings.name, run_id if is_active else None)
        if tracker.run_id != run_id:
            write_bytes(self._run_id_file, tracker.run_id.encode())
            parameters = _flatten_settings(settings.model_dump(exclude={"columns"}))
            tracker.log_batch(parameters, tags={"prefect.flow_run": self.flow_run_id or ""})
        return tracker

    @contextmanager
    def track_run(self, resume: bool = False) -> Iterator[None]:
        """End the MLflow run on exit, if one was started.

        With `resume`, the previous run is reopened: `dvc repro` runs each stage in a new process.
        """
        if not resume:
            self._run_id_file.unlink(missing_ok=True)
        try:
            yield
        except BaseException:
            # The error that ended the run, such as a full disk, may make this fail too.
            with suppress(Exception):
                self._end_run(succeeded=False)
            raise
        self._end_run(succeeded=True)

    def train_locally[T](
        self, name: str, function: Callable[[], T], describe: Callable[[T], ParamsAndMetrics]
    ) -> TaskResult[T]:
        """Run one training task in this process, and log it as a nested run."""
        result = self.executor.train_locally(name, function)
        self._log_result(result, describe)
        return result

    def train_all[T](
        self,
        kind: str,
        function: TaskFunction[T],
        shared: Any,
        inputs: Iterable[tuple[str, Any]],
        describe: Callable[[str, T], ParamsAndMetrics],
    ) -> Iterator[TaskResult[T]]:
        """Run one training task per named input, and log each as a nested run `{kind} {name}`.

        Each task calls `function(shared, task_input)`. `describe` maps the name and the value of a
        successful task to the parameters and metrics of its run.
        """
        train_all = self.executor.train_all
        if self._project.settings.modality.traits.is_file_backed:
            # The tasks share the decoded files, which dominate the cost, through the local cache.
            train_all = self.executor.train_all_locally
        named_inputs = ((f"{kind} {name}", task_input) for name, task_input in inputs)
        for result in train_all(function, shared, named_inputs):
            name = result.name.removeprefix(f"{kind} ")
            self._log_result(result, partial(describe, name))
            yield replace(result, name=name)

    def _log_result[T](
        self, result: TaskResult[T], describe: Callable[[T], ParamsAndMetrics]
    ) -> None:
        interval = (result.started, result.ended)
        if isinstance(result, TaskFailure):
            logger.info(f"  {result.name} failed: {result.message}")
            self.tracker.log_child_run(result.name, interval, {}, [], result.message)
        else:
            self.tracker.log_child_run(result.name, interval, *describe(result.value), None)

    def _end_run(self, succeeded: bool) -> None:
        if "tracker" in vars(self):
            self.tracker.end_run(succeeded)


def _flatten_settings(settings: dict[str, Any]) -> dict[str, Any]:
    flattened: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flattened |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flattened[name] = value
    return {name: value for name, value in flattened.items() if value is not None}
