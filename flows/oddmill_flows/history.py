"""Copies the embedded Prefect server's finished runs into a shared database.

Prefect's API would assign new ids, but the ledger refers to the existing ones.
"""

from functools import partial
from pathlib import Path
from uuid import UUID

import sqlalchemy as sa
from prefect.server.database.orm_models import Base

from oddmill.errors import StateError
from oddmill.integrations.postgres import PostgresDatabase
from oddmill.integrations.table_copy import Row, copy_rows, open_copy_connections

# Runs and their states refer to each other, so these columns are set after all rows are inserted.
_DEFERRED_COLUMNS = {"flow_run": ("state_id", "parent_task_run_id"), "task_run": ("state_id",)}
# These columns refer to tables that are not copied.
_CLEARED_COLUMNS = (
    "deployment_id",
    "work_queue_id",
    "infrastructure_document_id",
    "result_artifact_id",
)
_FINISHED_STATES = ["COMPLETED", "FAILED", "CRASHED"]


def copy_prefect_runs(sqlite_path: Path, database: PostgresDatabase) -> int:
    """Copy the finished flow runs from `sqlite_path` to `database`, and return their count.

    Deployments and their scheduled runs are not copied.

    Raises:
        StateError: `database` has no Prefect tables.
    """
    tables = Base.metadata.tables
    flows = tables["flow"]
    flow_runs = tables["flow_run"]
    task_runs = tables["task_run"]
    flow_run_ids = sa.select(flow_runs.c.id).where(flow_runs.c.state_type.in_(_FINISHED_STATES))
    task_run_ids = sa.select(task_runs.c.id).where(task_runs.c.flow_run_id.in_(flow_run_ids))
    with open_copy_connections(sqlite_path, database) as (source, target):
        if not sa.inspect(target).has_table("flow_run"):
            raise StateError(
                f"{database} is not the database of a Prefect server", code="wrong_database"
            )
        copy_rows(source, target, flows.select(), flows)
        target_ids_by_name = {row.name: row.id for row in target.execute(flows.select())}
        flow_id_map = {
            row.id: target_ids_by_name[row.name] for row in source.execute(flows.select())
        }
        for name, column, ids in (
            ("flow_run", "id", flow_run_ids),
            ("flow_run_state", "flow_run_id", flow_run_ids),
            ("task_run", "id", task_run_ids),
            ("task_run_state", "task_run_id", task_run_ids),
            ("log", "flow_run_id", flow_run_ids),
        ):
            table = tables[name]
            null_columns = (*_CLEARED_COLUMNS, *_DEFERRED_COLUMNS.get(name, ()))
            query = table.select().where(table.c[column].in_(ids))
            copy_rows(
                source, target, query, table, partial(_convert_row, null_columns, flow_id_map)
            )
        for table, ids in ((flow_runs, flow_run_ids), (task_runs, task_run_ids)):
            columns = [table.c[column] for column in _DEFERRED_COLUMNS[table.name]]
            query = sa.select(table.c.id.label("row_id"), *columns).where(table.c.id.in_(ids))
            if rows := [dict(row) for row in source.execute(query).mappings()]:
                target.execute(table.update().where(table.c.id == sa.bindparam("row_id")), rows)
        return len(source.execute(flow_run_ids).all())


def _convert_row(null_columns: tuple[str, ...], flow_id_map: dict[UUID, UUID], row: Row) -> Row:
    converted = {name: None if name in null_columns else value for name, value in row.items()}
    if "flow_id" in row:
        converted["flow_id"] = flow_id_map[row["flow_id"]]
    return converted
