"""Migrates an embedded project to the shared services in its settings.

Each step is idempotent. The ledger is copied last, and that commits the migration.
"""

import logging
from pathlib import Path

from oddmill.audit.verification_report import VerificationReport
from oddmill.audit.verify import verify_project
from oddmill.errors import IntegrityError, SettingsError, StateError
from oddmill.integrations.mlflow.migration import copy_mlflow_records
from oddmill.integrations.postgres import PostgresDatabase
from oddmill.integrations.table_copy import copy_rows
from oddmill.project.context import Project
from oddmill.project.factories import open_dvc_repo, open_embedded_mlflow_store, open_mlflow_store
from oddmill.registry.batches import list_label_partitions
from oddmill.registry.data_versions import push_data_files
from oddmill.registry.ledger import tables
from oddmill.registry.ledger.store import Ledger
from oddmill.registry.sync import push_ledger_head, push_state_files
from oddmill_flows.launch import open_flow_launcher

logger = logging.getLogger("oddmill")


def migrate_project(project: Project, databases: dict[str, str | None]) -> VerificationReport:
    """Copy the project's records and files to its services, and verify them there.

    Args:
        project: Has a local ledger, and settings that name the shared services.
        databases: The URLs of the databases behind the `mlflow` and `prefect` servers. An entry
            may be None if the settings name that database directly.

    Raises:
        SettingsError: A required service or database is not configured.
        StateError: There is no local ledger, or the shared one has different entries.
        IntegrityError: Verification fails before or after the migration.
    """
    if not (project.services.is_shared and project.storage):
        raise SettingsError(
            "set services.ledger, services.mlflow and services.storage in oddmill.yaml first",
            code="invalid_setting",
        )
    if not project.paths.ledger_file.exists():
        raise StateError(
            f"{project.root} has no local ledger, so there is nothing to move",
            code="nothing_to_migrate",
        )
    local_project = project.without_services()
    mlflow_database = _resolve_database(project, "mlflow", databases)
    prefect_file = project.paths.state / "prefect/prefect.db"
    has_flow_runs = project.services.prefect and prefect_file.exists()
    prefect_database = _resolve_database(project, "prefect", databases) if has_flow_runs else None
    with (
        project.acquire_lock("run", logger.info),
        project.acquire_lock("aliases"),
        project.acquire_lock("ledger"),
    ):
        _verify_or_raise(local_project, "the project does not verify, so it was not migrated")
        local_ledger = Ledger(local_project)
        shared_ledger = Ledger(project)
        _check_no_conflict(local_ledger, shared_ledger)

        embedded_store = open_embedded_mlflow_store(project)
        if embedded_store.file.exists():
            artifact_root = open_mlflow_store(project).artifact_root
            run_count = copy_mlflow_records(
                embedded_store, project.settings.name, mlflow_database, artifact_root
            )
            logger.info(f"MLflow: {run_count:,} runs")
        artifacts = list(filter(_is_artifact, (project.paths.mlflow / "artifacts").rglob("*")))
        project.storage.upload_files(
            {path.relative_to(project.root).as_posix(): path for path in artifacts}
        )
        label_partitions = list_label_partitions(local_ledger)
        push_data_files(
            project, [file for partition in label_partitions for file in partition.stored_files]
        )
        push_state_files(project)
        dvc = open_dvc_repo(project)
        dvc.initialize()
        dvc.push_outputs()
        logger.info(f"Storage: the data, and {len(artifacts):,} files of versions and runs")
        if prefect_database:
            with open_flow_launcher(project) as launcher:
                launcher.start_server()
                from oddmill_flows.history import copy_prefect_runs

                run_count = copy_prefect_runs(prefect_file, prefect_database)
                logger.info(f"Prefect: {run_count:,} flow runs")

        logger.info(f"Ledger: {_copy_ledger(local_ledger, shared_ledger):,} entries")
        for file in (project.paths.ledger_file, embedded_store.file):
            if file.exists():
                file.rename(file.with_suffix(".db.migrated"))
        push_ledger_head(project)
        return _verify_or_raise(project, "the project was migrated, but does not verify there")


def _resolve_database(
    project: Project, service: str, databases: dict[str, str | None]
) -> PostgresDatabase:
    if not project.services.get_server_url(service):
        return PostgresDatabase(getattr(project.services, service), f"services.{service}")
    if address := databases[service]:
        return PostgresDatabase(address, f"--{service}-database")
    raise SettingsError(
        f"services.{service} is a server, whose API cannot import runs with their existing ids;"
        f" pass its PostgreSQL database with --{service}-database",
        code="missing_option",
    )


def _is_artifact(path: Path) -> bool:
    return path.is_file() and path.parent.name != "__pycache__"


def _verify_or_raise(project: Project, message: str) -> VerificationReport:
    report = verify_project(project)
    if report.problems:
        raise IntegrityError(
            "\n  - ".join([f"{message}:", *report.problems]), code="verification_failed"
        )
    return report


def _check_no_conflict(local_ledger: Ledger, shared_ledger: Ledger) -> None:
    head = shared_ledger.read_database_head()
    if head.seq and head != local_ledger.read_database_head():
        name = local_ledger.project.settings.name
        raise StateError(
            f"services.ledger contains another ledger for the name {name!r}", code="name_conflict"
        )


def _copy_ledger(local_ledger: Ledger, shared_ledger: Ledger) -> int:
    """Copy the entries unless an earlier attempt did, and return their count."""
    if not shared_ledger.read_database_head().seq:
        with (
            local_ledger.database.begin_transaction() as source,
            shared_ledger.database.begin_transaction(True) as target,
        ):
            for table in (tables.entries, tables.head):
                copy_rows(source, target, table.select(), table)
    return shared_ledger.read_database_head().seq
