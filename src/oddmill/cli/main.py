"""The `oddmill` entry point: registers the subcommands, and reports errors."""

import errno
import gc
import logging
import os
import sqlite3
import sys
import warnings
from pathlib import Path

import click

import oddmill
from oddmill.cli import auditing, demo, operating, releasing, scoring, training, video
from oddmill.cli.output import ANY_PATH
from oddmill.errors import DiskFullError, OddmillError


class _OrderedGroup(click.Group):
    """Lists the commands in the order of their registration."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_OrderedGroup,
    commands=[
        command
        for module in (demo, training, scoring, video, releasing, operating, auditing)
        for command in module.COMMANDS
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "-C",
    "project_directory",
    default=".",
    metavar="DIR",
    type=ANY_PATH,
    help="The project directory.  [default: the current directory]",
)
@click.version_option(oddmill.__version__)
@click.pass_context
def cli(context: click.Context, project_directory: Path) -> None:
    """Train anomaly detectors on unlabelled data, and operate them in production."""
    context.obj = project_directory


def main() -> None:
    # Imports allocate many objects and no garbage. Long-running commands enable the collector.
    gc.disable()
    warnings.filterwarnings("ignore", module="PIL")
    logging.raiseExceptions = False
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        cli(prog_name="oddmill")
    except Exception as error:
        message = _format_error(error)
        if message is None or os.environ.get("ODDMILL_DEBUG"):
            raise
        click.echo(f"error: {message}", err=True)
        sys.exit(1)
    finally:
        # This skips the collection at exit, but triton would report its frozen objects as leaks.
        if "triton" not in sys.modules:
            gc.freeze()


def _format_error(error: BaseException) -> str | None:
    """Return the message for an error that a user can correct, or None for any other."""
    # This import would add 20 ms to the start of every command.
    from importlib.metadata import distributions

    if isinstance(error, OddmillError):
        return f"{error} [{error.code}]"
    if isinstance(error, ModuleNotFoundError) and any(distributions(name="oddmill-serving")):
        return (
            f"this command needs {error.name}, which oddmill-serving lacks; install oddmill instead"
            " [missing_dependency]"
        )
    # Libraries may have wrapped an error of the operating system.
    cause: BaseException | None = error
    while cause is not None:
        if _is_disk_full(cause):
            return _format_error(DiskFullError())
        if isinstance(cause, OSError) and cause.strerror:
            prefix = f"{cause.filename}: " if cause.filename else ""
            return f"{prefix}{cause.strerror} [os_error]"
        cause = cause.__cause__ or cause.__context__
    return None


def _is_disk_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return isinstance(error, OSError) and error.errno == errno.ENOSPC
