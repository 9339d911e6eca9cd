"""Waiting for a condition, and calling a function at intervals."""

import math
import threading
import time
from collections.abc import Callable


def poll_until[T](check: Callable[[], T], interval: float, timeout: float = math.inf) -> T:
    """Call `check` every `interval` seconds until its result is true.

    Returns:
        The last result, which is false if `timeout` seconds have passed.
    """
    deadline = time.monotonic() + timeout
    while not (result := check()) and time.monotonic() < deadline:
        time.sleep(interval)
    return result


class PeriodicThread:
    """Calls `function` every `interval` seconds on a daemon thread, until `stop`."""

    def __init__(self, name: str, interval: float, function: Callable[[], object]) -> None:
        self._interval = interval
        self._function = function
        self._is_stopping = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Return once a call that is in progress has ended."""
        self._is_stopping.set()
        self._thread.join()

    def _run_loop(self) -> None:
        while not self._is_stopping.wait(self._interval):
            self._function()
