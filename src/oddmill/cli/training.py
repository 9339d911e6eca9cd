"""The commands that create a project, train it and manage its data."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from oddmill.cli.output import (
    DIRECTORY_PATH,
    combine_decorators,
    configure_progress_logging,
    enable_garbage_collection,
    get_project_directory,
    input_format_options,
    json_option,
    lock_project,
    open_current_project,
    print_result,
    reason_option,
)
from oddmill.errors import StateError

if TYPE_CHECKING:
    from oddmill.pipeline.creation import ProjectCreationResult


@click.command("init")
@click.argument("directory", type=DIRECTORY_PATH)
@click.option(
    "--data",
    "source",
    required=True,
    metavar="SOURCE",
    help="A table, a directory of tables, images or clips, or a SQLAlchemy URL.",
)
@click.option("--query", metavar="SQL", help="The query to run, if SOURCE is a database.")
@click.option(
    "--label", metavar="COL", help="The column of labels. A missing value means unlabelled."
)
@click.option("--normal", metavar="VALUE", help="The label of a normal row.  [default: 0 or false]")
@click.option("--id", metavar="COL", help="The column that identifies each row.")
@click.option(
    "--group", metavar="COL", help="Rows with the same value in this column stay in one split."
)
@click.option("--time", metavar="COL", help="The column with the time of each row.")
@click.option(
    "--series", metavar="COL", help="The column that identifies each series, such as a sensor."
)
@click.option(
    "--per", metavar="COL", help="Train a detector for each value of this column, such as a site."
)
@click.option(
    "--ordered/--unordered",
    default=None,
    help="Whether a row's score depends on the preceding rows.  [default: inferred from the data]",
)
@click.option(
    "--paths", metavar="COL", help="The column of file paths, in a table of images or clips."
)
@click.option(
    "--ignore",
    "ignored_columns",
    metavar="COL",
    multiple=True,
    help="A column to exclude from the features. May be repeated.",
)
@click.option(
    "--missing",
    metavar="CODE",
    multiple=True,
    help="A code that denotes a missing value. May be repeated.",
)
@click.option(
    "--name", metavar="NAME", help="The model's name in MLflow.  [default: the directory's name]"
)
@input_format_options
@json_option
def init_project(
    directory: Path,
    ignored_columns: tuple[str, ...],
    name: str | None,
    as_json: bool,
    **data_options: Any,
) -> None:
    """Create a project in DIRECTORY for the data in SOURCE, and write its settings and contract."""
    from oddmill.pipeline.creation import create_project

    enable_garbage_collection()
    directory = get_project_directory() / directory
    # The name of each of these options is a key of the `data` settings.
    data_settings = {key: value for key, value in data_options.items() if value or value is False}
    creation = create_project(directory, data_settings, ignored_columns, name)
    result = {
        "name": creation.name,
        "rows": creation.row_count,
        "columns": {
            column: {"kind": decision.kind, "note": decision.reason}
            for column, decision in creation.column_decisions.items()
        },
        "variables": creation.secret_variables,
    }
    print_result(result, as_json, lambda: _format_creation(creation, directory))


def _format_creation(creation: ProjectCreationResult, directory: Path) -> str:
    from tabulate import tabulate

    lines = [creation.summary]
    rows = [
        [column, decision.kind, decision.reason]
        for column, decision in creation.column_decisions.items()
    ]
    if rows:
        lines += ["", tabulate(rows, ["column", "used as", "note"], disable_numparse=True)]
    lines.append(
        f"\nWrote oddmill.yaml, and contract.json with {creation.expectation_count} expectations."
        " Both can be edited."
    )
    lines += [
        f"The source's secret was not stored: set {variable} for each run."
        for variable in creation.secret_variables
    ]
    lines.append(f"Next: oddmill -C {shlex.quote(str(directory))} run")
    return "\n".join(lines)


@click.command("run")
@click.option(
    "--here", "run_locally", is_flag=True, help="Run in this process, even if a work pool is set."
)
@json_option
def run_pipeline(run_locally: bool, as_json: bool) -> None:
    """Ingest, validate, pretrain, fit, evaluate, register and promote.

    Stages whose inputs have not changed are skipped. The exit status is 1 if there is then no
    champion, unless a version awaits approval.
    """
    from oddmill.audit.status import get_project_status
    from oddmill_flows.launch import open_flow_launcher

    project = open_current_project()
    configure_progress_logging(as_json)
    with open_flow_launcher(project) as launcher:
        if project.services.work_pool and not run_locally:
            executed_stages = launcher.run_in_pool()
        else:
            run = launcher.run_retrain_flow()
            executed_stages = run.executed_stages if run else []
    status = get_project_status(project)
    result = {"stages": executed_stages, "retrained": "evaluate" in executed_stages} | status
    print_result(result, as_json, lambda: _format_run(result))
    if not status["champion"] and not status["awaits_approval"]:
        raise StateError(
            "no version has passed the gate, so there is no champion; see `oddmill history`",
            code="no_champion",
        )


def _format_run(result: dict[str, Any]) -> str:
    champion = result["champion"]
    text = (
        f"Version {champion['version']} is champion." if champion else "There is no champion yet."
    )
    if result["retrained"]:
        return text
    if result["stages"]:
        return f"Nothing was retrained. {text}"
    batch_lines = [
        f"Batch {batch['id']} ({batch['origin']}) is still {batch['status']}."
        for batch in result["batches_kept_out"]
    ]
    return "\n".join([f"Nothing changed, so nothing was retrained. {text}", *batch_lines])


@click.command("stage", hidden=True)
@click.argument("name")
def run_stage(name: str) -> None:
    """Run the pipeline stage NAME. `dvc repro` calls this command."""
    from oddmill.pipeline.graph import STAGES
    from oddmill.pipeline.run import PipelineRun

    stages_by_name = {stage.name: stage for stage in STAGES}
    if name not in stages_by_name:
        raise click.BadParameter(f"the stages are {', '.join(stages_by_name)}")
    configure_progress_logging()
    enable_garbage_collection()
    run = PipelineRun(open_current_project())
    with run.lock_project(), run.tasks.track_run(resume=name != STAGES[0].name):
        run.execute_stage(stages_by_name[name])


@click.group("contract")
def contract_group() -> None:
    """Manage the data contract: the expectations that every batch must meet."""


@contract_group.command("update")
@reason_option(required=False)
@click.option("--dry-run", is_flag=True, help="Print the changes without applying them.")
@json_option
def update_data_contract(reason: str, dry_run: bool, as_json: bool) -> None:
    """Update the contract after an intended change of the source, and record the changes."""
    from oddmill.pipeline.contract_update import update_contract

    enable_garbage_collection()
    project = open_current_project()
    with lock_project(project):
        changes = update_contract(project, reason, dry_run)
    if not changes:
        outcome = "The contract already matches the source."
    elif dry_run:
        outcome = "Nothing was changed."
    else:
        outcome = "Recorded. Earlier batches that violate the new contract stay out of training."
    result = {"changes": changes, "applied": bool(changes) and not dry_run}
    print_result(result, as_json, lambda: "\n".join([*changes, outcome]))


@click.group("batch")
def batch_group() -> None:
    """List the batches of data, and accept or exclude one that is held or invalid."""


@batch_group.command("list")
@json_option
def list_batches(as_json: bool) -> None:
    """List each batch with its origin, row count and validation status."""
    from tabulate import tabulate

    from oddmill.registry.batches import read_batch_checks

    checks = read_batch_checks(open_current_project())
    rows = [
        [check.id, check.origin, f"{check.rows:,}", check.status, "; ".join(check.reasons)]
        for check in checks
    ]
    text = "No batch has been validated yet."
    if rows:
        headers = ["batch", "origin", "rows", "status", "reasons"]
        text = tabulate(rows, headers, disable_numparse=True)
    print_result([check.model_dump() for check in checks], as_json, lambda: text)


_batch_decision_options = combine_decorators(
    click.argument("batch_id", metavar="ID"), reason_option(), json_option
)


@batch_group.command("accept")
@_batch_decision_options
def accept_batch(batch_id: str, reason: str, as_json: bool) -> None:
    """Accept the batch ID as normal data for training."""
    _record_batch_decision(batch_id, "accepted", reason, as_json)


@batch_group.command("exclude")
@_batch_decision_options
def exclude_batch(batch_id: str, reason: str, as_json: bool) -> None:
    """Exclude the batch ID from training."""
    _record_batch_decision(batch_id, "excluded", reason, as_json)


def _record_batch_decision(
    batch_id: str, status: Literal["accepted", "excluded"], reason: str, as_json: bool
) -> None:
    from oddmill.audit.status import summarize_entry
    from oddmill.registry.batches import resolve_batch

    entry = summarize_entry(resolve_batch(open_current_project(), batch_id, status, reason))
    print_result(entry, as_json, lambda: f"{entry['summary']} It takes effect in the next run.")


COMMANDS = [init_project, run_pipeline, run_stage, contract_group, batch_group]
