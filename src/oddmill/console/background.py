"""Runs jobs whose cost grows with the project off the request path, and caches their results."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from oddmill.errors import OddmillError
from oddmill.registry.ledger.store import format_timestamp

INTERNAL_ERROR_MESSAGE = "internal error; see the console's log"

_MAX_CACHED_JOBS = 32
# The cooldown is this multiple of a job's CPU time, so that a busy log cannot saturate a core.
_COOLDOWN_FACTOR = 5
_RETRY_DELAY_SECONDS = 5


@dataclass(frozen=True)
class JobResult[T]:
    """The value or the error message of a job's last completed run.

    Attributes:
        started_at: The start time of that run, or None if no run has completed.
        is_stale: Whether a newer run is due or in progress.
    """

    value: T | None = None
    error: str | None = None
    started_at: str | None = None
    is_stale: bool = True


@dataclass
class _Job:
    result: JobResult = field(default_factory=JobResult)
    future: Future | None = None
    inputs: object = None
    cooldown_end: float = 0.0

    def is_due(self, inputs: object) -> bool:
        if self.future is None:
            return True
        is_outdated = self.inputs != inputs or self.result.error is not None
        return is_outdated and self.future.done() and time.monotonic() > self.cooldown_end


class BackgroundJobRunner:
    """A stale-while-revalidate cache of job results, with LRU eviction."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(4, "console")
        self._jobs: dict[Hashable, _Job] = {}
        self._lock = threading.Lock()

    def get_latest_result[T](
        self, key: Hashable, compute: Callable[[], T], inputs: object = None, timeout: float = 2
    ) -> JobResult[T]:
        """Return the last result under `key`, and rerun `compute` if `inputs` have changed.

        Blocks only while there is no result yet, for at most `timeout` seconds.
        """
        with self._lock:
            job = self._jobs.pop(key, _Job())
            self._jobs[key] = job
            if len(self._jobs) > _MAX_CACHED_JOBS:
                del self._jobs[next(iter(self._jobs))]
            if job.is_due(inputs):
                job.inputs = inputs
                job.future = self._executor.submit(_run_job, job, compute)
            future = job.future
        assert future is not None
        if job.result.started_at is None:
            wait([future], timeout)
        is_stale = not future.done() or job.inputs != inputs
        return replace(job.result, is_stale=is_stale)

    def invalidate_result(self, key: Hashable) -> None:
        with self._lock:
            self._jobs.pop(key, None)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def _run_job(job: _Job, compute: Callable[[], object]) -> None:
    start_cpu_time = time.thread_time()
    started_at = format_timestamp(datetime.now(UTC))
    value = None
    error_message = None
    try:
        value = compute()
    except (OddmillError, OSError) as error:
        error_message = str(error)
    except Exception:
        logging.getLogger("oddmill").exception("Unhandled exception in a background job.")
        error_message = INTERNAL_ERROR_MESSAGE
    cpu_seconds = time.thread_time() - start_cpu_time
    cooldown = _RETRY_DELAY_SECONDS if error_message else _COOLDOWN_FACTOR * cpu_seconds
    job.cooldown_end = time.monotonic() + cooldown
    job.result = JobResult(value, error_message, started_at)
