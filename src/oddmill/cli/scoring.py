"""The `score` command."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from oddmill.cli.output import (
    ANY_PATH,
    DIRECTORY_PATH,
    FILE_PATH,
    TABLE_OUTPUT_HELP,
    echo,
    enable_garbage_collection,
    input_format_options,
    open_current_project,
    segment_option,
)
from oddmill.errors import DataError, ServiceError

if TYPE_CHECKING:
    import pandas as pd

    from oddmill.modalities.batch import ScoringResult

_MAX_LISTED_ERRORS = 5


@dataclass
class _ScoringTotals:
    row_count: int = 0
    alarm_count: int = 0
    versions: set[int] = field(default_factory=set)

    def add_predictions(self, predictions: pd.DataFrame) -> None:
        self.row_count += predictions["score"].count()
        self.alarm_count += predictions["is_anomaly"].sum()
        self.versions.update(predictions["model_version"].unique())


@click.command("score")
@click.argument("source", metavar="INPUT", type=ANY_PATH)
@click.option(
    "-o", "--output", type=FILE_PATH, help=f"{TABLE_OUTPUT_HELP}  [default: CSV on stdout]"
)
@click.option(
    "--version", metavar="N", type=int, help="Score with this version.  [default: the champion]"
)
@segment_option("The site of all rows. Not with --version.  [default: each row's own]")
@click.option(
    "--explain", is_flag=True, help="Add the columns, or the image region, behind each alarm."
)
@click.option(
    "--heatmaps",
    metavar="DIR",
    type=DIRECTORY_PATH,
    help="For images: write each one to this directory, with its anomaly map overlaid.",
)
@click.option(
    "--events",
    type=FILE_PATH,
    help="For sequences and video: write the alarms, merged into events, to this table.",
)
@click.option(
    "--state",
    type=FILE_PATH,
    help="For sequences: resume from the stream state in this file, and update it.",
)
@click.option(
    "--timeline",
    type=ANY_PATH,
    help="For video: plot the scores to this .png file, or to one per clip in this directory.",
)
@click.option(
    "--overlay",
    type=ANY_PATH,
    help="For video: draw the alarms on the clip in this .mp4 file, or on each in this directory.",
)
@click.option(
    "--log/--no-log",
    default=True,
    show_default=True,
    help="Whether to write to the prediction log, which lineage, labelling and monitoring use.",
)
@input_format_options
def score_input(
    source: Path,
    output: Path | None,
    version: int | None,
    segment: str | None,
    explain: bool,
    heatmaps: Path | None,
    events: Path | None,
    state: Path | None,
    timeline: Path | None,
    overlay: Path | None,
    log: bool,
    **format_options: Any,
) -> None:
    """Score INPUT, a file or a directory of files, with one output row per input row.

    A row that cannot be read has no score and is reported, and the exit status is then 1.
    """
    from oddmill.io.files import write_json
    from oddmill.io.writers import TableWriter, check_output_format, write_table
    from oddmill.modalities.batch import ScoringOptions
    from oddmill.monitoring.log_sync import upload_log
    from oddmill.scoring.batch import score_source
    from oddmill_flows.executors import open_cluster_executor

    enable_garbage_collection()
    if version is not None and segment is not None:
        raise click.UsageError("--version and --per are mutually exclusive")
    project = open_current_project()
    totals = _ScoringTotals()

    def write_predictions(predictions: pd.DataFrame) -> None:
        totals.add_predictions(predictions)
        writer.write(predictions)

    options = ScoringOptions(
        explain=explain,
        log=log,
        per=segment,
        parse_options={name: value for name, value in format_options.items() if value},
        output=output,
        events=events,
        state=state,
        heatmaps=heatmaps,
        timeline=timeline,
        overlay=overlay,
        sink=write_predictions,
    )
    if events:
        check_output_format(events)
    with TableWriter(output) as writer, open_cluster_executor(project) as executor:
        result = score_source(project, source, version, replace(options, executor=executor))
        write_predictions(result.frame)
    if events:
        write_table(result.events, events)
    # The state is written last, so that a call that cannot write its outputs can be retried.
    if state:
        write_json(state, result.state)
    try:
        upload_log(project)
    except ServiceError as error:
        echo(f"Cannot upload the prediction log; it is kept locally: {error}", err=True)
    echo(_format_summary(totals, result, output), err=True)
    if result.errors:
        raise DataError(_format_input_errors(result), code="unreadable_inputs")


def _format_summary(totals: _ScoringTotals, result: ScoringResult, output: Path | None) -> str:
    if len(totals.versions) > 1:
        summary = f"{len(totals.versions)} versions flag"
    else:
        summary = f"Version {min(totals.versions, default=result.version)} flags"
    summary += f" {totals.alarm_count:,} of {totals.row_count:,} {result.row_noun}"
    if result.events is not None and totals.alarm_count:
        event_count = len(result.events)
        summary += f", in {event_count:,} {'event' if event_count == 1 else 'events'}"
    return f"{summary}; see {output}" if output else f"{summary}."


def _format_input_errors(result: ScoringResult) -> str:
    lines = ["these inputs could not be read, and have no score:"]
    lines += result.errors[:_MAX_LISTED_ERRORS]
    unlisted_count = len(result.errors) + result.omitted_error_count - _MAX_LISTED_ERRORS
    if unlisted_count > 0:
        lines.append(f"and {unlisted_count:,} more")
    return "\n  ".join(lines)


COMMANDS = [score_input]
