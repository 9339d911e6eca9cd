"""Opens the cluster executor that `services.dask` configures."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from oddmill.executor import Executor
from oddmill.io.urls import expand_env_vars
from oddmill.project.context import Project


@contextmanager
def open_cluster_executor(project: Project) -> Iterator[Executor | None]:
    """Yield a Dask executor, or None if `services.dask` is not set."""
    # An environment variable that expands to an empty string disables Dask on this host.
    if not expand_env_vars(project.services.dask or ""):
        yield None
        return
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    from oddmill_flows.dask_executor import DaskExecutor

    with ExitStack() as stack:
        yield DaskExecutor(project.services.resolve_address("dask"), stack)
