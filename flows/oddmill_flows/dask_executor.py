"""Distributes tasks to Dask workers through prefect-dask. They need no project directory."""

import logging
import pickle
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from typing import Any
from urllib.parse import urlsplit

import dask
import distributed
from distributed.client import ClosedClientError
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.settings import get_current_settings
from prefect_dask import DaskTaskRunner

from oddmill.errors import OddmillError, ServiceError, SettingsError, TrainingError
from oddmill.executor import TaskFunction, TaskResult, TaskSuccess, capture_failure, run_timed
from oddmill.io.source_digest import hash_modules
from oddmill_flows.tasks import PrefectExecutor, register_task_run, sanitize_task_name

logger = logging.getLogger("oddmill")

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_NO_WORKER_TIMEOUT_SECONDS = 60
_RESULT_POLL_SECONDS = 2
_PENDING_TASKS_PER_THREAD = 3
_CONNECTION_ERRORS = (
    distributed.KilledWorker,
    distributed.CancelledError,
    ClosedClientError,
    OSError,
)
# Task graphs are large by design: they contain the inputs, which the workers cannot fetch.
_DASK_CONFIG = {
    "distributed.admin.large-graph-warning-threshold": "2GB",
    "logging.distributed": "critical",
}

type _ResultGetter = Callable[[], Any]


class DaskExecutor(PrefectExecutor):
    """Runs `map` and `train_all` on a Dask cluster, to which it connects on first use.

    Args:
        address: The address of a scheduler, or the number of local workers to start.
        stack: Closes the connection, and stops the local workers.
    """

    def __init__(self, address: str, stack: ExitStack) -> None:
        self._address = address
        self._stack = stack
        self._has_reset_reporters = False

    def map(self, function: TaskFunction, shared: Any, inputs: Iterable[Any]) -> Iterator[Any]:
        def submit_task(shared_future: distributed.Future, task_input: Any) -> _ResultGetter:
            future = self._runner.client.submit(
                _run_on_worker, function, shared_future, SerializedPayload(task_input), pure=False
            )
            return partial(self._wait_for_result, future)

        return self._iter_results(submit_task, shared, inputs)

    def train_all(
        self, function: TaskFunction, shared: Any, inputs: Iterable[tuple[str, Any]]
    ) -> Iterator[TaskResult]:
        is_prefect_local = urlsplit(get_current_settings().api.url).hostname in _LOOPBACK_HOSTS
        if is_prefect_local and urlsplit(self._address).hostname not in (None, *_LOOPBACK_HOSTS):
            raise SettingsError(
                "Dask workers report to Prefect, so with services.dask on another host,"
                " services.prefect must name a server that they can reach",
                code="invalid_setting",
            )

        def reset_reporters() -> None:
            """A worker's reporters cache the API URL, but the embedded server's changes per run."""
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogWorker

            for reporter in (EventsWorker, APILogWorker):
                reporter.drain_all(timeout=2)

        def submit_task(
            shared_future: distributed.Future, named_input: tuple[str, Any]
        ) -> _ResultGetter:
            if is_prefect_local and not self._has_reset_reporters:
                with self._translate_errors():
                    self._runner.client.run(reset_reporters)
                self._has_reset_reporters = True
            name, task_input = named_input
            task_name = sanitize_task_name(name)
            prefect_task = task(
                _train_on_worker, name=task_name, task_run_name=task_name, cache_policy=NO_CACHE
            )
            arguments = {
                "name": name,
                "function": function,
                "shared": shared_future,
                "task_input": SerializedPayload(task_input),
            }
            future = self._runner.submit(prefect_task, arguments)

            def get_result() -> TaskSuccess:
                state = self._wait_for_result(future.wrapped_future, TrainingError)
                register_task_run(future.task_run_id)
                return state.result()

            return partial(capture_failure, name, get_result)

        return self._iter_results(submit_task, shared, inputs)

    def _iter_results(
        self,
        submit_task: Callable[[distributed.Future, Any], _ResultGetter],
        shared: Any,
        inputs: Iterable[Any],
    ) -> Iterator[Any]:
        """Yield the results in input order. Limiting the pending tasks bounds the memory use."""
        shared_future = None
        pending: deque[_ResultGetter] = deque()
        for task_input in inputs:
            client = self._runner.client
            if shared_future is None:
                # Unlike scattered data, a task's result is recomputed if its worker exits.
                shared_future = client.submit(
                    _return_payload, SerializedPayload(shared), pure=False
                )
            pending.append(submit_task(shared_future, task_input))
            while len(pending) > _PENDING_TASKS_PER_THREAD * max(self._count_threads(), 1):
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()

    def _wait_for_result(
        self, future: distributed.Future, killed_error_type: type[OddmillError] = ServiceError
    ) -> Any:
        """Dask reassigns a lost worker's tasks, and would wait indefinitely if none is left."""
        deadline = time.monotonic() + _NO_WORKER_TIMEOUT_SECONDS
        with self._translate_errors():
            while True:
                try:
                    return future.result(timeout=_RESULT_POLL_SECONDS)
                except distributed.KilledWorker:
                    raise killed_error_type(
                        "every Dask worker that ran this task died; check their memory limits",
                        code="worker_killed",
                    ) from None
                except TimeoutError:
                    pass
                if self._count_threads():
                    deadline = time.monotonic() + _NO_WORKER_TIMEOUT_SECONDS
                elif time.monotonic() > deadline:
                    raise OSError(f"it has had no worker for {_NO_WORKER_TIMEOUT_SECONDS} seconds")

    def _count_threads(self) -> int:
        with self._translate_errors():
            return sum(self._runner.client.nthreads().values())

    @cached_property
    def _runner(self) -> DaskTaskRunner:
        self._stack.enter_context(dask.config.set(_DASK_CONFIG))
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        if self._address.isdigit():
            cluster_kwargs = {
                "n_workers": int(self._address),
                "threads_per_worker": 1,
                # Without TLS, any user of this host could execute code on the workers.
                "security": True,
                "host": "127.0.0.1",
                "dashboard_address": None,
                "memory_limit": 0,
                "silence_logs": logging.CRITICAL,
            }
            runner = DaskTaskRunner(cluster_kwargs=cluster_kwargs)
        elif self._address.startswith("tls") and not distributed.Security().tls_ca_file:
            raise SettingsError(
                "services.dask is tls://, so Dask needs its certificates; set"
                " DASK_DISTRIBUTED__COMM__TLS__CA_FILE, and ...__TLS__CLIENT__CERT and __KEY",
                code="missing_certificate",
            )
        else:
            runner = DaskTaskRunner(address=self._address)
        with self._translate_errors():
            threads_by_worker = self._stack.enter_context(runner).client.nthreads()
        logger.info(f"  on Dask, with {len(threads_by_worker)} workers")
        return runner

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except _CONNECTION_ERRORS as error:
            # A disconnected client stays closed, so a retry needs a new one.
            vars(self).pop("_runner", None)
            reason = (str(error) or type(error).__name__).splitlines()[0]
            raise ServiceError(
                f"services.dask ({self._address}) cannot be used: {reason}",
                code="service_unavailable",
            ) from None


class SerializedPayload:
    """A pickled value. Dask and Prefect would traverse a plain one in search of futures."""

    def __init__(self, value: Any) -> None:
        self.payload_id = uuid.uuid4().hex
        self.code_digest = _get_code_digest()
        self.content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)

    def deserialize(self) -> Any:
        """Return the value.

        Raises:
            SettingsError: This process runs other oddmill code than the one that pickled it.
        """
        if self.code_digest != _get_code_digest():
            raise SettingsError(
                "a worker of services.dask has another version of oddmill than this host, so its"
                " results could not be traced to their code; install the same version",
                code="code_mismatch",
            )
        return pickle.loads(self.content)


@cache
def _get_code_digest() -> str:
    return hash_modules("oddmill")


def _return_payload(payload: SerializedPayload) -> SerializedPayload:
    return payload


_worker_lock = threading.Lock()
_shared_input_cache: dict[str, Any] = {}


def _run_on_worker(
    function: TaskFunction, shared: SerializedPayload, task_input: SerializedPayload
) -> Any:
    """Deserialize `shared` once per worker, and call `function`.

    Tasks run one at a time, because training sets process-wide thread limits.
    """
    with _worker_lock:
        if shared.payload_id not in _shared_input_cache:
            _shared_input_cache.clear()
            _shared_input_cache[shared.payload_id] = shared.deserialize()
        return function(_shared_input_cache[shared.payload_id], task_input.deserialize())


def _train_on_worker(
    name: str, function: TaskFunction, shared: SerializedPayload, task_input: SerializedPayload
) -> TaskSuccess:
    return run_timed(name, partial(_run_on_worker, function, shared, task_input))
