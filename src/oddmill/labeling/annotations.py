"""Reviewers' annotations of predictions. Each is stored at once, and later becomes a label."""

import json
from collections.abc import Iterable
from typing import Literal, NamedTuple

from oddmill.monitoring.database import open_database, query_database
from oddmill.project.context import Project

type AnnotationLabel = Literal["normal", "anomalous", "skipped"]
type SelectionReason = Literal["top", "uncertain", "random"]

_CREATE_TABLES_SQL = """
CREATE TABLE IF NOT EXISTS marks (
    prediction_id TEXT NOT NULL UNIQUE, verdict TEXT NOT NULL, why TEXT NOT NULL,
    actor TEXT NOT NULL, recorded INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS marks_waiting ON marks (recorded);
"""


class Annotation(NamedTuple):
    """`selection_reason` is why the prediction was shown. It is pending until `is_recorded`."""

    prediction_id: str
    verdict: AnnotationLabel
    selection_reason: SelectionReason
    actor: str
    is_recorded: bool = False


class AnnotationStore:
    """A SQLite table with at most one annotation per prediction."""

    def __init__(self, project: Project) -> None:
        self._path = project.paths.predictions / "marks.db"

    def add_annotation(self, annotation: Annotation) -> None:
        """Store `annotation`, replacing any earlier annotation of its prediction."""
        self._execute_many("INSERT OR REPLACE INTO marks VALUES (?, ?, ?, ?, ?)", [annotation])

    def delete_pending(self, prediction_id: str) -> None:
        """Delete the annotation of `prediction_id`, unless it is already recorded as a label."""
        query = "DELETE FROM marks WHERE prediction_id = ? AND NOT recorded"
        self._execute_many(query, [(prediction_id,)])

    def mark_recorded(self, annotations: list[Annotation]) -> None:
        """Mark `annotations` as recorded. One that has changed since it was read stays pending."""
        query = "UPDATE marks SET recorded = 1 WHERE prediction_id = ? AND verdict = ? AND why = ?"
        self._execute_many(query, [annotation[:3] for annotation in annotations])

    def list_pending(self) -> list[Annotation]:
        """Return the annotations that are not yet recorded, oldest first."""
        return self._select_annotations("WHERE recorded = 0 ORDER BY rowid")

    def list_latest(self, count: int) -> list[Annotation]:
        """Return the last `count` annotations, newest first."""
        return self._select_annotations("ORDER BY rowid DESC LIMIT ?", count)

    def get_by_prediction_ids(self, prediction_ids: list[str]) -> dict[str, Annotation]:
        """Return the annotations of `prediction_ids` by id, oldest first."""
        clause = "WHERE prediction_id IN (SELECT value FROM json_each(?)) ORDER BY rowid"
        annotations = self._select_annotations(clause, json.dumps(prediction_ids))
        return {annotation.prediction_id: annotation for annotation in annotations}

    def count_annotations(self) -> int:
        """Return the number of annotations, pending or recorded."""
        return sum(count for (count,) in query_database(self._path, "SELECT count(*) FROM marks"))

    def _select_annotations(self, clause: str, *parameters: object) -> list[Annotation]:
        rows = query_database(self._path, f"SELECT * FROM marks {clause}", *parameters)
        return [Annotation(*row) for row in rows]

    def _execute_many(self, query: str, rows: Iterable[tuple]) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with open_database(self._path, _CREATE_TABLES_SQL) as database, database:
            database.executemany(query, rows)
