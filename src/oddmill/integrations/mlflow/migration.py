"""Copies the embedded MLflow's records into a shared database.

MLflow's API would assign new run ids and version numbers, but the ledger refers to the old ones.
"""

from functools import partial

import sqlalchemy as sa

from oddmill.errors import StateError
from oddmill.integrations.mlflow.client import prepare_database_uri
from oddmill.integrations.mlflow.store import PATH_COLUMNS, EmbeddedMlflowStore
from oddmill.integrations.postgres import PostgresDatabase
from oddmill.integrations.table_copy import Row, copy_rows, open_copy_connections

_TABLES = (
    *("experiment_tags", "runs", "params", "metrics", "latest_metrics", "tags"),
    *("registered_models", "registered_model_tags", "model_versions", "model_version_tags"),
    "registered_model_aliases",
)


def copy_mlflow_records(
    local: EmbeddedMlflowStore, name: str, database: PostgresDatabase, artifact_root: str
) -> int:
    """Copy the experiment and model `name` from `local` to `database`, and return the run count.

    Stored paths are rewritten to `artifact_root`. The files themselves are not copied.
    """
    old_root = local.get_stored_root() or local.artifact_root
    prepare_database_uri(database)
    with open_copy_connections(local.file, database) as (source, target):
        source_metadata = sa.MetaData()
        target_metadata = sa.MetaData()
        source_metadata.reflect(source, only=["experiments", *_TABLES])
        target_metadata.reflect(target, only=["experiments", *_TABLES])
        _check_name_available(source, target, name, database)

        def relocate_row(table: str, row: Row, **overrides: int) -> Row:
            values = {k: v for k, v in row.items() if k in target_metadata.tables[table].c}
            paths = {
                c: row[c]
                for c in PATH_COLUMNS.get(table, ())
                if (row[c] or "").startswith(old_root)
            }
            paths = {c: artifact_root + path.removeprefix(old_root) for c, path in paths.items()}
            return values | paths | overrides

        experiments = source_metadata.tables["experiments"]
        target_experiments = target_metadata.tables["experiments"]
        result = source.execute(experiments.select().where(experiments.c.name == name))
        experiment = relocate_row("experiments", dict(result.mappings().one()))
        source_id = experiment.pop("experiment_id")
        target_id = target.scalar(
            sa.select(target_experiments.c.experiment_id).where(target_experiments.c.name == name)
        )
        if target_id is None:
            target_id = target.scalar(
                target_experiments.insert()
                .values(experiment)
                .returning(target_experiments.c.experiment_id)
            )

        runs = source_metadata.tables["runs"]
        run_query = sa.select(runs.c.run_uuid).where(runs.c.experiment_id == source_id)
        for table in (source_metadata.tables[table] for table in _TABLES):
            if "experiment_id" in table.c:
                condition = table.c.experiment_id == source_id
                renumbered = {"experiment_id": target_id}
            else:
                condition = (
                    table.c.run_uuid.in_(run_query)
                    if "run_uuid" in table.c
                    else table.c.name == name
                )
                renumbered = {}
            copy_rows(
                source,
                target,
                table.select().where(condition),
                target_metadata.tables[table.name],
                partial(relocate_row, table.name, **renumbered),
            )
        return len(source.execute(run_query).all())


def _check_name_available(
    source: sa.Connection, target: sa.Connection, name: str, database: PostgresDatabase
) -> None:
    query = sa.text("SELECT version, run_id FROM model_versions WHERE name = :name")
    source_versions, target_versions = (
        set(connection.execute(query, {"name": name})) for connection in (source, target)
    )
    if target_versions - source_versions:
        raise StateError(
            f"MLflow at {database} already has another model named {name!r}",
            code="model_name_conflict",
        )
