"""The commands for operations: serve, monitor, label, schedule, ui and migrate."""

from pathlib import Path

import click

from oddmill.cli.output import (
    EXISTING_FILE_PATH,
    Decorator,
    configure_progress_logging,
    echo,
    json_option,
    lock_project,
    open_current_project,
    print_result,
    reason_option,
)


def _port_option(default: int, help_text: str = "The TCP port to listen on.") -> Decorator:
    return click.option(
        "--port",
        metavar="N",
        default=default,
        show_default=True,
        type=click.IntRange(1, 65_535),
        help=help_text,
    )


def _host_option(token_variable: str) -> Decorator:
    return click.option(
        "--host",
        metavar="ADDRESS",
        default="127.0.0.1",
        show_default=True,
        help=f"The IP address to listen on. Any but loopback requires a token in {token_variable}.",
    )


@click.command("serve")
@_port_option(8000)
@_host_option("ODDMILL_TOKEN")
def serve_champion(port: int, host: str) -> None:
    """Serve the champion over HTTP, and reload it on every promotion and rollback."""
    from oddmill.serving.server import run_scoring_server

    configure_progress_logging()
    run_scoring_server(open_current_project(), host, port)


@click.command("monitor")
@click.option(
    "--retrain/--no-retrain",
    default=None,
    help="Whether an alert starts a run.  [default: the setting monitor.retrain]",
)
@json_option
def monitor_predictions(retrain: bool | None, as_json: bool) -> None:
    """Check recent predictions for a raised alarm rate and for drift, and list drifted columns."""
    from oddmill_flows.launch import open_flow_launcher

    project = open_current_project()
    configure_progress_logging(as_json)
    with open_flow_launcher(project) as launcher:
        report = launcher.run_monitor_flow(retrain)
    if as_json:
        print_result(report, as_json, str)


@click.command("label")
@click.argument("file", required=False, type=EXISTING_FILE_PATH)
@click.option(
    "--pattern",
    "pattern_id",
    metavar="ID",
    help="Label the rows of this recurring pattern instead of a FILE. Requires --as.",
)
@click.option(
    "--as",
    "pattern_label",
    metavar="LABEL",
    help="The label for --pattern: `normal`, or a type of anomaly.",
)
@click.option(
    "--random",
    "is_random_sample",
    is_flag=True,
    help="Declare that the rows are a random sample, and were not selected by score.",
)
@reason_option(required=False)
@json_option
def add_labels(
    file: Path | None,
    pattern_id: str | None,
    pattern_label: str | None,
    is_random_sample: bool,
    reason: str,
    as_json: bool,
) -> None:
    """Record the labels in FILE, for the next run to use.

    FILE has a column `label`, with `normal` or a type of anomaly. It identifies each row by
    `prediction_id`, by the id column, or by its values.
    """
    if (file is None) == (pattern_id is None) or (pattern_id is None) != (pattern_label is None):
        raise click.UsageError("specify either FILE, or --pattern with --as")
    from oddmill.audit.status import summarize_entry
    from oddmill.io.columns import format_names
    from oddmill.labeling.label_files import read_labels
    from oddmill.labeling.pattern_labels import make_pattern_labels
    from oddmill.labeling.store import record_labels

    project = open_current_project()
    with lock_project(project):
        if file:
            labels, unknown_ids = read_labels(project, file, is_random_sample)
        else:
            labels = make_pattern_labels(project, pattern_id or "", pattern_label or "")
            unknown_ids = []
        entry = summarize_entry(record_labels(project, labels, reason))
    text = f"{entry['summary']} The next run uses them."
    if unknown_ids:
        text += (
            f" No stored row has the id {format_names(unknown_ids)}; those labels apply once the"
            " rows are ingested."
        )
    print_result(entry | {"unknown_ids": unknown_ids}, as_json, lambda: text)


@click.command("schedule")
@click.option(
    "--cron", metavar="EXPR", help="The cron expression for retraining, such as '0 3 * * *'."
)
@click.option(
    "--monitor-cron", metavar="EXPR", help="The cron expression for monitoring; initially hourly."
)
@click.option(
    "--timezone",
    metavar="NAME",
    help="The time zone of both expressions, such as Europe/Oslo; initially the system's.",
)
@_port_option(4200, "The loopback port of Prefect's UI.")
def run_schedule(port: int, **schedule_options: str | None) -> None:
    """Retrain and monitor on a schedule, for as long as this command runs.

    With `services.work_pool`, it deploys the schedule to Prefect and returns. An expression or
    time zone that is omitted keeps its previous value.
    """
    from oddmill_flows.launch import run_on_schedule

    configure_progress_logging()
    overrides = {name: value for name, value in schedule_options.items() if value}
    run_on_schedule(open_current_project(), port, overrides)


@click.command("ui")
@_port_option(8080)
@_host_option("ODDMILL_UI_TOKEN")
@click.option("--read-only", is_flag=True, help="Reject every change, for example for auditors.")
def serve_console(port: int, host: str, read_only: bool) -> None:
    """Serve the web console, to review alarms, promote versions and trace lineage."""
    from oddmill.console.app import run_console

    configure_progress_logging()
    run_console(open_current_project(), host, port, read_only)


@click.command("migrate")
@click.option(
    "--mlflow-database", metavar="URL", help="MLflow's database, if that service is a server."
)
@click.option(
    "--prefect-database", metavar="URL", help="Prefect's database, if that service is a server."
)
def migrate_to_services(mlflow_database: str | None, prefect_database: str | None) -> None:
    """Migrate the project and its history to the shared services in its settings."""
    from oddmill_flows.migration import migrate_project

    configure_progress_logging()
    database_urls = {"mlflow": mlflow_database, "prefect": prefect_database}
    report = migrate_project(open_current_project(), database_urls)
    echo(
        f"Migrated and verified {report.entries:,} ledger entries and {report.files:,} files."
        " Restart any `serve`, `ui` or `schedule` process of this project."
    )


COMMANDS = [
    serve_champion,
    monitor_predictions,
    add_labels,
    run_schedule,
    serve_console,
    migrate_to_services,
]
