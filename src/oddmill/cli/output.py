"""What the commands share: options, the current project, and text and JSON output."""

import gc
import json
import logging
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import click

from oddmill.project.context import Project

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

FILE_PATH = click.Path(dir_okay=False, path_type=Path)
EXISTING_FILE_PATH = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY_PATH = click.Path(file_okay=False, path_type=Path)
ANY_PATH = click.Path(path_type=Path)
TABLE_OUTPUT_HELP = "The table to write: a .csv, .tsv, .parquet or .jsonl file."

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to `decorators`, stacked in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
frame_rate_option = click.option(
    "--frame-rate",
    metavar="FPS",
    type=click.FloatRange(0, 10_000, min_open=True),
    help="Frames per second, for clips that are directories of images.",
)
input_format_options = combine_decorators(
    click.option(
        "--decimal",
        type=click.Choice(["point", "comma"]),
        help="The decimal separator, for files in which it is ambiguous.",
    ),
    click.option(
        "--dates",
        type=click.Choice(["day-first", "month-first"]),
        help="The order of day and month, for files with ambiguous dates such as 01/02/2025.",
    ),
    click.option(
        "--encoding", metavar="NAME", help="The encoding of text that is not UTF-8 or UTF-16."
    ),
    click.option("--sheet", metavar="NAME", help="The sheet to read, in a workbook with several."),
    frame_rate_option,
)


def reason_option(required: bool = True) -> Decorator:
    """Return the `--reason` option, whose value has its whitespace normalized."""

    def parse_reason(context: click.Context, option: click.Parameter, text: str | None) -> str:
        reason = " ".join((text or "").split())
        if required and not reason:
            raise click.BadParameter("it must not be empty")
        return reason

    return click.option(
        "--reason",
        required=required,
        callback=parse_reason,
        help="The reason to record in the ledger.",
    )


def segment_option(help_text: str) -> Decorator:
    """Return the `--per` option, which is passed as the parameter `segment`."""
    return click.option("--per", "segment", metavar="VALUE", help=help_text)


def enable_garbage_collection() -> None:
    """Enable the collector, which `main` disabled, for a command that processes much data."""
    gc.freeze()
    gc.enable()


def get_project_directory() -> Path:
    """Return the value of `-C`."""
    directory: Path = click.get_current_context().obj
    return directory


def open_current_project() -> Project:
    return Project.open(get_project_directory())


def lock_project(project: Project) -> AbstractContextManager[None]:
    """Hold the run lock, for a command that modifies the inputs of a run."""
    from oddmill.registry.sync import lock_and_sync

    return lock_and_sync(project, lambda text: echo(text, err=True))


def echo(text: str, err: bool = False) -> None:
    """Print `text` without control characters, since it may quote untrusted data."""
    click.echo(_CONTROL_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", text), err=err)


def print_result(result: Any, as_json: bool, format_text: Callable[[], str]) -> None:
    """Print `result` as JSON if `as_json`, and otherwise the text from `format_text`."""
    echo(json.dumps(result, indent=2) if as_json else format_text())


class _EchoHandler(logging.Handler):
    def __init__(self, always_use_stderr: bool) -> None:
        super().__init__()
        self._always_use_stderr = always_use_stderr

    def emit(self, record: logging.LogRecord) -> None:
        echo(self.format(record), err=self._always_use_stderr or record.levelno > logging.INFO)
        sys.stdout.flush()


def configure_progress_logging(as_json: bool = False) -> None:
    """Print log records: warnings to stderr, and others to stdout unless it is for JSON."""
    logger = logging.getLogger("oddmill")
    logger.handlers = [_EchoHandler(always_use_stderr=as_json)]
    logger.propagate = False
    logger.setLevel(logging.INFO)
