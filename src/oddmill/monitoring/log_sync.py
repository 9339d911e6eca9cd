"""Shares the prediction log through the storage, so that any project directory can read it.

Predictions are written locally first, since serving must not depend on the storage. They are
uploaded in segments: small SQLite logs that other project directories merge into theirs.
"""

import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from oddmill.errors import IntegrityError
from oddmill.monitoring.database import open_database
from oddmill.monitoring.log_files import (
    CREATE_TABLES_SQL,
    INSERT_BLOCK_SQL,
    INSERT_SCHEMA_SQL,
    list_log_files,
)
from oddmill.project.context import Project

if TYPE_CHECKING:
    from oddmill.integrations.storage import Storage

_KEY_PREFIX = "predictions"
_MAX_SEGMENT_BYTES = 32 << 20
_MAX_RECENT_BYTES = 256 << 20
# A much larger interval would overflow `datetime`.
_MAX_AGE_HOURS = 24 * 36_500
# The range of block rowids of each segment that was uploaded (`sent`) or downloaded.
_CREATE_SEGMENTS_SQL = (
    "CREATE TABLE IF NOT EXISTS parcels (key TEXT PRIMARY KEY, first, last, sent)"
)
_SELECT_UNSENT_SQL = """
SELECT rowid, * FROM blocks WHERE rowid > (SELECT coalesce(max(last), 0) FROM parcels WHERE sent)
AND NOT EXISTS (SELECT 1 FROM parcels WHERE blocks.rowid BETWEEN parcels.first AND parcels.last)
ORDER BY rowid
"""
_SELECT_LAST_ROWID_SQL = "SELECT coalesce(max(rowid), 0) FROM blocks"


def upload_log(project: Project) -> None:
    """Upload the local predictions that the project's storage lacks, if it has a storage."""
    if project.storage:
        for path in list_log_files(project.paths.predictions):
            while _upload_segment(path, project.storage):
                pass


def download_recent_log(project: Project) -> None:
    """Download the segments of the last `monitor.hours`, newest first, up to a size limit."""
    if project.storage:
        for byte_count in download_log_segments(project, project.settings.monitor.hours):
            if byte_count > _MAX_RECENT_BYTES:
                break


def delete_expired_log_segments(project: Project) -> None:
    """Delete the segments in the storage that are older than `predictions.keep_days`."""
    if project.storage:
        min_key = _get_min_key(24 * project.settings.predictions.keep_days)
        keys = project.storage.list_keys(_KEY_PREFIX)
        project.storage.delete_keys(key for key in keys if key < min_key)


def download_log_segments(project: Project, max_age_hours: float | None = None) -> Iterator[int]:
    """Merge the segments that the local log lacks, newest first.

    Yields:
        The total number of bytes downloaded, after each segment.

    Raises:
        IntegrityError: A segment is not a valid log.
    """
    assert project.storage
    project.paths.predictions.mkdir(exist_ok=True)
    min_key = _get_min_key(max_age_hours) if max_age_hours else ""
    keys = (key for key in project.storage.list_keys(_KEY_PREFIX) if key >= min_key)
    byte_count = 0
    local_keys: dict[Path, set[str]] = {}
    for key in sorted(keys, reverse=True):
        path = project.paths.predictions / f"{key.split('/')[1][:10]}.db"
        if path not in local_keys:
            with open_database(path, CREATE_TABLES_SQL) as log, log:
                log.execute(_CREATE_SEGMENTS_SQL)
                local_keys[path] = {row[0] for row in log.execute("SELECT key FROM parcels")}
        if key not in local_keys[path] and (content := project.storage.read_bytes(key)):
            _merge_segment(path, key, content)
            byte_count += len(content)
            yield byte_count


def _upload_segment(path: Path, storage: Storage) -> bool:
    """Upload the next unsent blocks of the daily file at `path`. Return whether there were any."""
    with (
        open_database(path, CREATE_TABLES_SQL) as log,
        closing(sqlite3.connect(":memory:")) as segment,
    ):
        log.execute(_CREATE_SEGMENTS_SQL)
        rows = []
        byte_count = 0
        with closing(log.execute(_SELECT_UNSENT_SQL)) as cursor:
            while byte_count < _MAX_SEGMENT_BYTES and (row := cursor.fetchone()):
                rows.append(row)
                byte_count += len(row[-1])
        if not rows:
            return False
        versions = {row[3] for row in rows}
        schemas = [row for row in log.execute("SELECT * FROM schemas") if row[0] in versions]
        segment.executescript(CREATE_TABLES_SQL)
        with segment:
            segment.executemany(INSERT_SCHEMA_SQL, schemas)
            segment.executemany(INSERT_BLOCK_SQL, (row[1:] for row in rows))
        key = f"{_KEY_PREFIX}/{path.stem}/{time.time_ns()}-{uuid.uuid4().hex[:8]}.db"
        storage.write_bytes(key, segment.serialize())
        with log:
            log.execute("INSERT INTO parcels VALUES (?, ?, ?, 1)", (key, rows[0][0], rows[-1][0]))
    return True


def _merge_segment(path: Path, key: str, content: bytes) -> None:
    with closing(sqlite3.connect(":memory:")) as segment:
        try:
            segment.deserialize(content)
            schemas = segment.execute("SELECT * FROM schemas").fetchall()
            blocks = segment.execute("SELECT * FROM blocks").fetchall()
        except sqlite3.Error as error:
            raise IntegrityError(
                f"{key} in the shared storage was altered: {error}", code="altered_file"
            ) from None
    with open_database(path) as log, log:
        log.execute("BEGIN IMMEDIATE")
        [previous_rowid] = log.execute(_SELECT_LAST_ROWID_SQL).fetchone()
        log.executemany(INSERT_SCHEMA_SQL, schemas)
        log.executemany(INSERT_BLOCK_SQL, blocks)
        log.execute(
            f"INSERT OR IGNORE INTO parcels VALUES (?, ?, ({_SELECT_LAST_ROWID_SQL}), 0)",
            (key, previous_rowid + 1),
        )


def _get_min_key(max_age_hours: float) -> str:
    """Return a lower bound on the keys of the day `max_age_hours` ago, and of later days."""
    start = datetime.now(UTC) - timedelta(hours=min(max_age_hours, _MAX_AGE_HOURS))
    return f"{_KEY_PREFIX}/{start:%Y-%m-%d}"
