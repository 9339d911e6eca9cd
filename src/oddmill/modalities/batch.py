"""The options and the result of batch scoring."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from oddmill.executor import Executor


@dataclass(frozen=True)
class ScoringOptions:
    """The options of `oddmill score`.

    If `sink` is set, tables and video pass it each chunk of output rows, and do not retain them.
    """

    explain: bool = False
    log: bool = True
    per: str | None = None
    executor: Executor | None = None
    parse_options: dict[str, Any] = field(default_factory=dict)
    output: Path | None = None
    events: Path | None = None
    state: Path | None = None
    heatmaps: Path | None = None
    timeline: Path | None = None
    overlay: Path | None = None
    sink: Callable[[pd.DataFrame], None] | None = None

    @property
    def output_paths(self) -> dict[str, Path]:
        """The path options that are set, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Path)}


@dataclass(frozen=True)
class ScoringResult:
    """The output of batch scoring.

    Attributes:
        frame: The output rows.
        version: The model version that scored them, if it is registered.
        errors: One message for each input that has no score.
        row_noun: The plural noun for the rows, for messages.
        events: Consecutive alarms merged into events, if rows are ordered.
        state: The stream state after the last row, if rows are ordered.
        omitted_error_count: The number of further errors, which `errors` does not list.
    """

    frame: pd.DataFrame
    version: int | None
    errors: list[str]
    row_noun: str = "rows"
    events: pd.DataFrame | None = None
    state: dict[str, Any] | None = None
    omitted_error_count: int = 0

    @staticmethod
    def concatenate(parts: list[ScoringResult]) -> ScoringResult:
        """Merge the results of scorers that each scored a subset of the files."""
        events = [part.events for part in parts if part.events is not None]
        return replace(
            parts[0],
            frame=pd.concat([part.frame for part in parts], ignore_index=True),
            errors=[error for part in parts for error in part.errors],
            events=pd.concat(events, ignore_index=True) if events else None,
        )
