"""Executors, which run tasks. Those for Prefect and Dask are in `oddmill_flows`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from oddmill.errors import TrainingError

type TaskFunction[T] = Callable[[Any, Any], T]
"""Takes the shared input and one task's input. Dask requires all three to be picklable."""


@dataclass(frozen=True)
class TaskSuccess[T]:
    """The `value` of a training task. The times are Unix times."""

    name: str
    started: float
    ended: float
    value: T


@dataclass(frozen=True)
class TaskFailure:
    """The `message` of the `TrainingError` that ended a training task."""

    name: str
    started: float
    ended: float
    message: str


type TaskResult[T] = TaskSuccess[T] | TaskFailure


class Executor(ABC):
    """Runs tasks, and yields their results in the order of their inputs."""

    @abstractmethod
    def run_task[T](self, name: str, function: Callable[[], T]) -> T:
        """Call `function` in this process as the task `name`. Errors propagate."""

    def map[T](self, function: TaskFunction[T], shared: Any, inputs: Iterable[Any]) -> Iterator[T]:
        """Apply `function` to each input, without recording tasks."""
        return map(partial(function, shared), inputs)

    def train_all[T](
        self, function: TaskFunction[T], shared: Any, inputs: Iterable[tuple[str, Any]]
    ) -> Iterator[TaskResult[T]]:
        """Run one training task for each pair of a name and an input."""
        return self.train_all_locally(function, shared, inputs)

    def train_all_locally[T](
        self, function: TaskFunction[T], shared: Any, inputs: Iterable[tuple[str, Any]]
    ) -> Iterator[TaskResult[T]]:
        """As `train_all`, in this process."""
        return (self.train_locally(name, partial(function, shared, item)) for name, item in inputs)

    def train_locally[T](self, name: str, function: Callable[[], T]) -> TaskResult[T]:
        """Run one training task in this process."""
        return capture_failure(
            name, partial(self.run_task, name, partial(run_timed, name, function))
        )


class LocalExecutor(Executor):
    """Calls functions directly, and records nothing."""

    def run_task[T](self, name: str, function: Callable[[], T]) -> T:
        return function()


def run_timed[T](name: str, function: Callable[[], T]) -> TaskSuccess[T]:
    """Call `function`, and return its value as the result of the task `name`."""
    started = time.time()
    value = function()
    return TaskSuccess(name, started, time.time(), value)


def capture_failure[T](name: str, get_result: Callable[[], TaskSuccess[T]]) -> TaskResult[T]:
    """Turn a `TrainingError` into a result, so that it does not stop the other tasks."""
    started = time.time()
    try:
        return get_result()
    except TrainingError as error:
        return TaskFailure(name, started, time.time(), str(error))


def partition_results[T](results: Iterable[TaskResult[T]]) -> tuple[dict[str, T], dict[str, str]]:
    """Return the values of the successful tasks and the messages of the failed ones, by name."""
    values: dict[str, T] = {}
    failures: dict[str, str] = {}
    for result in results:
        if isinstance(result, TaskFailure):
            failures[result.name] = result.message
        else:
            values[result.name] = result.value
    return values, failures
