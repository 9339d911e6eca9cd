"""Runs functions as recorded Prefect tasks."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID, uuid4

from prefect import tags, task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.states import State

from oddmill.errors import ServiceError, SourceError
from oddmill.executor import Executor
from oddmill.project.context import Project
from oddmill_flows.records import get_project_tag, wait_for_task_records

_TIMEOUT_AFTER_ERROR_SECONDS = 20

# A scheduled run has no command that sets the level, and Prefect would not record the stages' log.
logging.getLogger("oddmill").setLevel(logging.INFO)

_task_run_ids: list[UUID] = []
_calls_by_token: dict[str, tuple[Callable[[], Any], list[Any]]] = {}


class PrefectExecutor(Executor):
    """Runs tasks in this process, and records each in Prefect."""

    def run_task[T](self, name: str, function: Callable[[], T]) -> T:
        return run_as_task(name, function)


def register_task_run(task_run_id: UUID) -> None:
    """Make `track_flow_run` wait until the record of `task_run_id` is stored."""
    _task_run_ids.append(task_run_id)


def sanitize_task_name(name: str) -> str:
    """Replace the characters that Prefect rejects in a task name or parses as a template."""
    return re.sub(r"[/%&<>{}]", "_", name)[:200]


def run_as_task(name: str, function: Callable[[], Any], retry_seconds: Sequence[float] = ()) -> Any:
    """Call `function` as the Prefect task `name`, and return its result.

    DVC decides what runs, so Prefect's cache is disabled and Prefect never receives the result.
    After a `SourceError` or `ServiceError`, the task is retried with the delays in `retry_seconds`.
    """
    task_name = sanitize_task_name(name)
    prefect_task = task(
        lambda token: _call_registered_function(token),
        name=task_name,
        task_run_name=task_name,
        cache_policy=NO_CACHE,
        retries=len(retry_seconds),
        retry_delay_seconds=list(retry_seconds) or 0,
        retry_condition_fn=lambda _, __, state: isinstance(state.data, SourceError | ServiceError),
    )
    token = uuid4().hex
    results: list[Any] = []
    _calls_by_token[token] = (function, results)
    try:
        prefect_task(token)
    finally:
        del _calls_by_token[token]
    return results[0]


def _call_registered_function(token: str) -> Any:
    """Look the function up by `token`, because Dask pickles a task with its enclosing tasks."""
    function, results = _calls_by_token[token]
    register_task_run(TaskRunContext.get().task_run.id)
    results.append(function())
    return results[0] if isinstance(results[0], State) else None


@contextmanager
def track_flow_run(project: Project) -> Iterator[None]:
    """Tag the flow that runs in the block, and wait on exit until its tasks are stored."""
    try:
        with tags(get_project_tag(project)):
            yield
    except Exception:
        # The cause of the error may also have made Prefect's database unusable.
        with suppress(Exception):
            wait_for_task_records(
                project, list(dict.fromkeys(_task_run_ids)), _TIMEOUT_AFTER_ERROR_SECONDS
            )
        raise
    else:
        wait_for_task_records(project, list(dict.fromkeys(_task_run_ids)))
    finally:
        _task_run_ids.clear()
