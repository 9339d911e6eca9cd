"""One pipeline run: the inputs that its stages share, and the staleness checks."""

import importlib
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from oddmill.dataset.source import Source
from oddmill.errors import DataError, SettingsError, TrainingError
from oddmill.io.files import read_json
from oddmill.modalities.files.source import FileSource
from oddmill.pipeline.graph import STAGES, Stage, write_dvc_file
from oddmill.pipeline.params import compute_ingestion_digest, compute_stage_params
from oddmill.pipeline.pending import find_outdated_rates, find_undecided_versions
from oddmill.pipeline.tasks import TrackedTasks
from oddmill.project.context import Project
from oddmill.project.factories import open_dvc_repo, open_mlflow_store, open_source
from oddmill.project.paths import BATCHES_DIRECTORY, PARAMS_FILE, REGISTERED_FILE
from oddmill.registry.aliases import find_alias_mismatches, is_alias_sync_pending
from oddmill.registry.batches import read_admitted_data, read_latest_snapshot
from oddmill.registry.retention import find_expired_versions
from oddmill.registry.sync import lock_and_sync, push_state
from oddmill.registry.versions import VersionRegistry

if TYPE_CHECKING:
    from oddmill.training.search_spec import SearchSpec


logger = logging.getLogger("oddmill")


class PipelineRun:
    """Locks the project, decides which stages are stale, and passes each its `Stage.inputs`."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.dvc = open_dvc_repo(project)
        self.tasks = TrackedTasks(project)
        self.executed_stages: list[str] = []
        self.start_time = time.time()
        self.previous_run_crashed = False
        self._is_in_progress = False
        self._marker_file = project.paths.state / "run.started"

    @contextmanager
    def lock_project(self) -> Iterator[None]:
        """Acquire the run lock, synchronize the project state, and prepare the DVC files."""
        with lock_and_sync(self.project, logger.info):
            if not self._is_in_progress:
                self.previous_run_crashed = self._marker_file.exists()
            self.dvc.recover_lock_files()
            self.dvc.initialize()
            write_dvc_file(self.project)
            yield

    def clean_up_after_crash(self) -> None:
        """Terminate the MLflow runs and delete the partial files that a killed run left."""
        from oddmill.integrations.mlflow.tracking import terminate_orphaned_runs

        terminate_orphaned_runs(open_mlflow_store(self.project), self.project.settings.name)
        for partial_file in self.project.paths.batches.glob(".partial-*"):
            partial_file.unlink()

    def is_source_unchanged(self) -> bool:
        """Return whether ingesting the source would reproduce the latest snapshot."""
        snapshot = read_latest_snapshot(self.project)
        ingestion_digest = compute_ingestion_digest(self.project)
        try:
            return snapshot.reading == ingestion_digest and snapshot.sources == self.source.digests
        except DataError:
            return False  # The ingest task raises the same error, and records it.

    def is_up_to_date(self) -> bool:
        """Return whether no stage has work to do. Imports no training library."""
        project = self.project
        snapshot = read_latest_snapshot(project)
        versions = VersionRegistry(project)
        if self.previous_run_crashed or not (project.root / REGISTERED_FILE).exists():
            return False
        return (
            self.is_source_unchanged()
            and not self.dvc.find_stale_stages([stage.name for stage in STAGES])
            and read_json(project.root / PARAMS_FILE) == compute_stage_params(project, snapshot)
            and not find_undecided_versions(project)
            and not find_outdated_rates(project)
            and not find_expired_versions(versions)
            and not (is_alias_sync_pending(versions) or find_alias_mismatches(versions))
            and not open_mlflow_store(project).has_moved()
        )

    @contextmanager
    def mark_in_progress(self) -> Iterator[None]:
        """Keep a marker file during the block, by which the next run detects a crash. Reentrant."""
        is_outermost = not self._is_in_progress
        self._is_in_progress = True
        self._marker_file.touch()
        try:
            yield
        except DataError, SettingsError, TrainingError:
            if is_outermost:
                self._marker_file.unlink()
            raise
        if is_outermost:
            self._marker_file.unlink()

    def run_stage_if_stale(self, stage: Stage) -> bool:
        """Run `stage` unless DVC reports it as up to date, and return whether it ran."""
        if not stage.always_run and not self.dvc.find_stale_stages([stage.name]):
            logger.info(f"{stage.name}: unchanged")
            return False
        self.execute_stage(stage)
        self.dvc.commit_stage(stage.name)
        if BATCHES_DIRECTORY in stage.outs:
            # The data must be in shared storage before a ledger entry refers to it.
            push_state(self.project)
            self.dvc.push_outputs()
        self.executed_stages.append(stage.name)
        return True

    def execute_stage(self, stage: Stage) -> None:
        """Call the function of `stage`. Its module is imported lazily, since that is slow."""
        module = importlib.import_module(f"oddmill.pipeline.stages.{stage.name}")
        inputs = {name: getattr(self, name) for name in stage.inputs}
        getattr(module, stage.name)(self.project, **inputs)

    @property
    def training_start(self) -> float | None:
        """The start time of this run if it executed every training stage, otherwise None."""
        has_trained = {"pretrain", "fit", "evaluate"} <= set(self.executed_stages)
        return self.start_time if has_trained else None

    @cached_property
    def source(self) -> Source | FileSource:
        return open_source(self.project)

    @cached_property
    def search_spec(self) -> SearchSpec:
        from oddmill.training.sampling import load_training_rows
        from oddmill.training.search_spec import SearchSpec

        project = self.project
        rows = load_training_rows(
            project.partition_store, read_admitted_data(project), project.settings
        )
        return SearchSpec(rows, project.settings, project.root)
