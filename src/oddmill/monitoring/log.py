"""The prediction log: one SQLite file per day, so that expiry is the deletion of a file."""

import re
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from oddmill.errors import StateError
from oddmill.inference.schema import Schema
from oddmill.monitoring.database import open_database, query_database
from oddmill.monitoring.log_files import (
    CREATE_TABLES_SQL,
    INSERT_BLOCK_SQL,
    INSERT_SCHEMA_SQL,
    get_file_change_token,
    list_log_files,
)
from oddmill.monitoring.log_sync import download_log_segments
from oddmill.monitoring.prediction_batch import PredictionBatch
from oddmill.project.context import Project

_PREDICTION_ID = re.compile(r"([0-9a-f]{12})-(\d{1,18})")
_SELECT_SQL = (
    "SELECT writer, first, version, content, schema FROM blocks JOIN schemas USING (version)"
)


class LogBlock(NamedTuple):
    """A serialized `PredictionBatch`, as a row of the table `blocks`."""

    writer: str
    first_index: int
    version: int
    timestamp: float
    row_count: int
    alarm_count: int
    payload: bytes

    @classmethod
    def from_prediction_batch(cls, batch: PredictionBatch) -> LogBlock:
        """Serialize `batch`. The timestamp is that of its last prediction."""
        return cls(
            writer=batch.writer_id,
            first_index=batch.first_index,
            version=batch.version,
            timestamp=batch.results[-1, 0],
            row_count=len(batch),
            alarm_count=int(batch.results[:, 3].sum()),
            payload=batch.to_bytes(),
        )


class PredictionLog:
    """Writes and reads the predictions in a project's directory."""

    def __init__(self, project: Project) -> None:
        self.directory = project.paths.predictions
        self._project = project

    def write_batches(
        self, batches: Iterable[PredictionBatch], schemas: Mapping[int, Schema], keep_days: int
    ) -> None:
        """Serialize `batches` and pass them to `write_blocks`."""
        self.write_blocks(list(map(LogBlock.from_prediction_batch, batches)), schemas, keep_days)

    def write_blocks(
        self, blocks: list[LogBlock], schemas: Mapping[int, Schema], keep_days: int
    ) -> None:
        """Commit `blocks` to today's file, skipping those that it already has.

        `schemas` has the schema of each block's version. The first write of a day deletes the
        files that are older than `keep_days`.
        """
        path = self.directory / f"{datetime.now(UTC):%Y-%m-%d}.db"
        if not path.exists():
            self.directory.mkdir(exist_ok=True)
            self._delete_expired_files(keep_days)
        with open_database(path, CREATE_TABLES_SQL) as database, database:
            stored_versions = {row[0] for row in database.execute("SELECT version FROM schemas")}
            new_versions = {block.version for block in blocks} - stored_versions
            new_schemas = [
                (version, schemas[version].model_dump_json()) for version in new_versions
            ]
            database.executemany(INSERT_SCHEMA_SQL, new_schemas)
            database.executemany(INSERT_BLOCK_SQL, blocks)

    def find_predictions(
        self, prediction_ids: Iterable[str]
    ) -> Iterator[tuple[PredictionBatch, int]]:
        """Yield the batch of each of `prediction_ids`, and the prediction's index in it.

        A prediction that the local log lacks is downloaded from the shared storage, if any.

        Raises:
            StateError: An id is malformed, or is not in the log.
        """
        batch = None
        change_token = self.get_change_token()
        for prediction_id in prediction_ids:
            writer_id, index = _parse_prediction_id(prediction_id)
            if not (
                batch
                and batch.writer_id == writer_id
                and 0 <= index - batch.first_index < len(batch)
            ):
                batch = _find_batch(self.directory, writer_id, index, change_token)
            if batch is None and self._project.storage:
                for _ in download_log_segments(self._project):
                    # The token covers only the newest file, and a segment may be of any day.
                    change_token = (self.get_change_token(), time.time())
                    if batch := _find_batch(self.directory, writer_id, index, change_token):
                        break
            if batch is None:
                raise StateError(
                    f"prediction {prediction_id} is not in the log, which retains predictions for"
                    " `predictions.keep_days`",
                    code="unknown_prediction",
                )
            yield batch, index - batch.first_index

    def iter_recent_batches(self, version: int, hours: float) -> Iterator[PredictionBatch]:
        """Yield the predictions of `version` from the last `hours`, newest first."""
        query = f"{_SELECT_SQL} WHERE version = ? AND at >= ? ORDER BY at DESC, blocks.rowid DESC"
        return _query_batches(self.directory, query, version, time.time() - 3_600 * hours)

    def iter_newest_batches(self) -> Iterator[PredictionBatch]:
        """Yield the predictions of every version, in reverse order of writing."""
        return _query_batches(self.directory, f"{_SELECT_SQL} ORDER BY blocks.rowid DESC")

    def list_daily_files(self) -> list[Path]:
        """Return the log's files, newest first."""
        return list_log_files(self.directory)

    def get_change_token(self) -> Hashable:
        """Return a value that changes whenever a prediction is logged."""
        return tuple((path, get_file_change_token(path)) for path in self.list_daily_files()[:1])

    def _delete_expired_files(self, keep_days: int) -> None:
        min_date = f"{datetime.now(UTC) - timedelta(days=keep_days):%Y-%m-%d}"
        for path in self.directory.glob("????-??-??.db*"):
            if path.name[:10] < min_date:
                path.unlink(missing_ok=True)


def _parse_prediction_id(prediction_id: str) -> tuple[str, int]:
    match = _PREDICTION_ID.fullmatch(prediction_id)
    if not match:
        raise StateError(
            f"{prediction_id!r} is not a prediction id, which looks like 3f9a1c2b7d40-17",
            code="invalid_prediction_id",
        )
    return match[1], int(match[2])


@lru_cache(maxsize=4)
def _find_batch(
    directory: Path, writer_id: str, index: int, change_token: Hashable
) -> PredictionBatch | None:
    """Return the batch that contains a prediction. `change_token` only invalidates the cache.

    An old batch costs a query on every later file, and one console page may request it repeatedly.
    """
    query = (
        f"{_SELECT_SQL} WHERE writer = ? AND first <= ?2 AND first + rows > ?2"
        " ORDER BY first DESC LIMIT 1"
    )
    return next(_query_batches(directory, query, writer_id, index), None)


def _query_batches(directory: Path, query: str, *parameters: object) -> Iterator[PredictionBatch]:
    schemas: dict[int, Schema] = {}
    for path in list_log_files(directory):
        rows = query_database(path, query, *parameters)
        for writer_id, first_index, version, payload, schema_json in rows:
            if version not in schemas:
                schemas[version] = Schema.model_validate_json(schema_json)
            yield PredictionBatch.from_bytes(
                writer_id, first_index, version, payload, schemas[version]
            )
