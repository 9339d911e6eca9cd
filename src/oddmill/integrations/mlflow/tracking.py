"""A run in MLflow, with a nested run for each encoder and candidate."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from oddmill.integrations.mlflow.client import Metric, Param, RunTag
from oddmill.integrations.mlflow.store import MlflowStore

_PARENT_RUN_TAG = "mlflow.parentRunId"
_EXPERIMENT_TAGS = {"oddmill": "1", "mlflow.experimentKind": "custom_model_development"}

type MetricPoint = tuple[str, float, int]
"""A metric's name, value and step."""


class RunTracker:
    """Starts a run in the experiment `name`, or resumes `run_id`."""

    def __init__(self, store: MlflowStore, name: str, run_id: str | None = None) -> None:
        self.client = store.client
        experiment = self.client.get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage == "deleted":
            self.client.restore_experiment(experiment.experiment_id)
        artifacts = store.artifact_root
        self.experiment_id = (
            experiment.experiment_id
            if experiment
            else self.client.create_experiment(name, artifacts, _EXPERIMENT_TAGS)
        )
        self.run_id = run_id or self._create_run(time.strftime("run %Y-%m-%d %H:%M:%S"), {})

    def log_batch(
        self,
        params: Mapping[str, Any] | None = None,
        metrics: Iterable[MetricPoint] = (),
        tags: Mapping[str, str] | None = None,
        run_id: str | None = None,
    ) -> None:
        """Log to `run_id`, by default the tracked run. Values are truncated to MLflow's limits."""
        timestamp_ms = int(1000 * time.time())
        self.client.log_batch(
            run_id or self.run_id,
            [Metric(name, value, timestamp_ms, step) for name, value, step in metrics],
            [Param(name, str(value)[:6000]) for name, value in (params or {}).items()],
            [RunTag(name, value[:5000]) for name, value in (tags or {}).items()],
        )

    def log_child_run(
        self,
        name: str,
        span: tuple[float, float],
        params: Mapping[str, Any],
        metrics: Iterable[MetricPoint],
        failure: str | None,
    ) -> str:
        """Record a finished nested run, and return its id. `span` is its start and end time."""
        run_id = self._create_run(name, {_PARENT_RUN_TAG: self.run_id}, int(1000 * span[0]))
        self.log_batch(params, metrics, {"failure": failure} if failure else {}, run_id)
        self.client.set_terminated(run_id, "FAILED" if failure else "FINISHED", int(1000 * span[1]))
        return run_id

    def log_artifacts(self, directory: Path, name: str) -> None:
        self.client.log_artifacts(self.run_id, str(directory), name)

    def end_run(self, succeeded: bool) -> None:
        self.client.set_terminated(self.run_id, "FINISHED" if succeeded else "FAILED")

    def _create_run(self, name: str, tags: dict[str, str], start_time_ms: int | None = None) -> str:
        run = self.client.create_run(
            self.experiment_id, start_time_ms, tags | {"oddmill": "1"}, name[:250]
        )
        return str(run.info.run_id)


def terminate_orphaned_runs(store: MlflowStore, name: str) -> None:
    """Mark the running runs of the experiment `name` as killed.

    Call it with the run lock held and before a run starts, when no other run can be active.
    """
    client = store.client
    if experiment := client.get_experiment_by_name(name):
        query = "attributes.status = 'RUNNING' and tags.oddmill = '1'"
        for run in client.search_runs([experiment.experiment_id], query):
            client.set_terminated(run.info.run_id, "KILLED")
