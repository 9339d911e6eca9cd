"""Thread pools, for libraries that release the GIL."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, respecting a cgroup quota."""
    count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(count, math.ceil(quota / period))
    return count


def run_parallel[T, R](
    function: Callable[[T], R], items: Collection[T], unit: str | None = None
) -> list[R]:
    """Apply `function` to `items` on all CPUs, and return the results in order.

    With `unit`, the name of one item, a slow call shows a progress bar.
    """
    if len(items) == 1:
        return [function(*items)]
    if unit is None:
        return list(map_parallel(function, items))
    from oddmill.progress import track_progress

    return list(map_parallel(function, track_progress(items, unit)))


def map_parallel[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int | None = None
) -> Iterator[R]:
    """Apply `function` to `items` on all CPUs, and yield the results in order.

    The number of buffered results is bounded. For large items, `threads` sets both the thread count
    and the buffer size.
    """
    with ThreadPoolExecutor(threads or get_cpu_count()) as pool:
        yield from pool.map(function, items, buffersize=threads or 4 * get_cpu_count())
