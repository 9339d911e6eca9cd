"""Passes the launcher's `PipelineRun` to the flow, so that the source is not hashed twice.

This is a separate module because Dask pickles a flow with the globals that it uses.
"""

from contextvars import ContextVar
from pathlib import Path

from oddmill.pipeline.run import PipelineRun
from oddmill.project.context import Project

prepared_run: ContextVar[PipelineRun] = ContextVar("prepared")


def get_or_create_run(root: Path) -> PipelineRun:
    """Return the launcher's run or, in a scheduled flow, a new run of the project at `root`."""
    return prepared_run.get(None) or PipelineRun(Project.open(root))
