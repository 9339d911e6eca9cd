"""The status file of the current or last run, which is readable without a Prefect server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from oddmill.errors import get_safe_message
from oddmill.io.files import read_json, write_json
from oddmill.project.context import Project
from oddmill.registry.ledger.store import format_timestamp
from oddmill.registry.sync import lock_and_sync

logger = logging.getLogger("oddmill")

_STATUS_FILE = "last-run.json"

_current_status: ContextVar[dict[str, Any]] = ContextVar("current_status")


@contextmanager
def track_run_status(project: Project) -> Iterator[None]:
    """Acquire the run lock, and record the outcome of the block in the status file. Reentrant."""
    if _current_status.get(None) is not None:
        yield
        return
    with lock_and_sync(project, logger.info):
        token = _current_status.set({})
        try:
            update_run_status(project, state="running", started=_format_current_time())
            yield
            update_run_status(project, state="finished", ended=_format_current_time())
        except Exception as error:
            update_run_status(
                project, state="failed", ended=_format_current_time(), error=get_safe_message(error)
            )
            raise
        finally:
            _current_status.reset(token)


def update_run_status(project: Project, **fields: Any) -> None:
    """Merge `fields` into the status file. Call it inside `track_run_status`.

    A write error, as on a full disk, is ignored, so that it does not mask the run's error.
    """
    status = _current_status.get()
    status.update(fields)
    with suppress(OSError):
        write_json(project.paths.state / _STATUS_FILE, status)


def read_run_status(project: Project) -> dict[str, Any] | None:
    """Return the status, if any. Its `state` is running, finished, failed or interrupted."""
    path = project.paths.state / _STATUS_FILE
    status = read_json(path) if path.exists() else None
    if status and status["state"] == "running" and not project.locks.is_held("run"):
        # The run may have ended between the first read and the lock check.
        status = read_json(path)
        status["state"] = status["state"].replace("running", "interrupted")
    return status


def _format_current_time() -> str:
    return format_timestamp(datetime.now(UTC))
