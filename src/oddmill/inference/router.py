"""Routes rows to the scorer of their segment, or to the pooled scorer."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from oddmill.errors import DataError
from oddmill.inference.scorer import Scorer
from oddmill.io.columns import find_column_indices, format_names
from oddmill.io.strings import map_cells, normalize_category

if TYPE_CHECKING:
    import pandas as pd


class ScorerRouter:
    """The champions of a project with `data.per`, as `oddmill.load` returns them.

    A segment (a site) is one value of the `per` column.

    Attributes:
        pooled_scorer: Scores the rows whose segment is missing or has no scorer.
        segment_scorers: The scorer of each segment that has one.
        segment_column: The name of the `per` column.
    """

    def __init__(
        self,
        pooled_scorer: Scorer,
        segment_scorers: Mapping[str, Scorer],
        segment_column: str | None,
    ) -> None:
        self.pooled_scorer = pooled_scorer
        self.segment_scorers = segment_scorers
        self.segment_column = segment_column

    def get_scorer(self, segment: Any) -> Scorer:
        """Return the scorer of `segment`, or the pooled scorer if it has none."""
        return self.segment_scorers.get(normalize_category(segment) or "", self.pooled_scorer)

    def route_rows(self, segments: Iterable[str | None]) -> dict[Scorer, list[int]]:
        """Return the row indices of each scorer, given the normalized segment of each row."""
        routes: dict[Scorer, list[int]] = {}
        for index, segment in enumerate(segments):
            scorer = self.segment_scorers.get(segment or "", self.pooled_scorer)
            routes.setdefault(scorer, []).append(index)
        return routes

    def read_segments(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the normalized segment of each row of `frame`.

        Raises:
            DataError: The `per` column is missing. Otherwise the pooled scorer would silently score
                every row.
        """
        column = self.segment_column or ""
        header = tuple(frame.columns.tolist())
        if not (indices := find_column_indices((column,), header)):
            raise DataError(
                f"column {column!r}, which selects each row's model, is missing; found"
                f" {format_names(header)}. Add it, or pass one value for all rows as `per`",
                code="missing_column",
            )
        return map_cells(frame.iloc[:, indices[column]], normalize_category)

    def score(self, rows: Any, per: Any = None) -> pd.DataFrame:
        """Score each row with the scorer of its segment.

        Args:
            rows: The input of `Scorer.score`.
            per: The segment of all rows. Required unless `rows` is a table with the `per` column.

        Returns:
            The result of `Scorer.score`, with the additional column `model_version`.

        Raises:
            DataError: The segment is not specified, or the input is invalid.
        """
        return self._apply_by_segment(
            rows, per, lambda scorer, segment_rows: scorer.score(segment_rows)
        )

    def explain(self, rows: Any, top: int = 3, per: Any = None) -> pd.DataFrame:
        """Explain each row with the scorer of its segment.

        Args:
            rows: The input of `Scorer.explain`.
            top: The maximum number of attributions per row.
            per: The segment of all rows. Required unless `rows` is a table with the `per` column.

        Returns:
            The result of `Scorer.explain`, with the additional column `model_version`.

        Raises:
            DataError: The segment is not specified, or the input is invalid.
        """
        return self._apply_by_segment(
            rows, per, lambda scorer, segment_rows: scorer.explain(segment_rows, top)
        )

    def _apply_by_segment(
        self, rows: Any, per: Any, function: Callable[[Scorer, Any], Any]
    ) -> pd.DataFrame:
        import pandas as pd

        if per is not None:
            scorer = self.get_scorer(per)
            return function(scorer, rows).assign(model_version=scorer.version)
        if self.pooled_scorer.manifest.table.traits.is_file_backed or not isinstance(
            rows, pd.DataFrame
        ):
            raise DataError(
                f"pass the {self.segment_column} of this input as `per`", code="missing_segment"
            )
        positional_rows = rows.reset_index(drop=True)
        routes = self.route_rows(self.read_segments(rows))
        parts = [
            function(scorer, positional_rows.iloc[indices]).assign(model_version=scorer.version)
            for scorer, indices in (routes or {self.pooled_scorer: []}).items()
        ]
        result = pd.concat(parts).sort_index(kind="stable")
        return result.set_axis(rows.index[result.index])

    def __repr__(self) -> str:
        return (
            f"<ScorerRouter of {len(self.segment_scorers):,} scorers per {self.segment_column},"
            f" and {self.pooled_scorer!r}>"
        )
