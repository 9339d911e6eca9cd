"""The layout of the prediction log's daily SQLite files, which the log and its sync share."""

from contextlib import suppress
from pathlib import Path

CREATE_TABLES_SQL = """
CREATE TABLE IF NOT EXISTS schemas (version INTEGER PRIMARY KEY, schema TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS blocks (
    writer TEXT NOT NULL, first INTEGER NOT NULL, version INTEGER NOT NULL, at REAL NOT NULL,
    rows INTEGER NOT NULL, alarms INTEGER NOT NULL, content BLOB NOT NULL, UNIQUE (writer, first)
);
CREATE INDEX IF NOT EXISTS blocks_by_time ON blocks (version, at, rows, alarms);
"""
INSERT_BLOCK_SQL = "INSERT OR IGNORE INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?)"
INSERT_SCHEMA_SQL = "INSERT OR IGNORE INTO schemas VALUES (?, ?)"


def list_log_files(directory: Path) -> list[Path]:
    """Return the daily files in `directory`, newest first."""
    return sorted(directory.glob("????-??-??.db"), reverse=True)


def get_file_change_token(path: Path) -> tuple[tuple[int, int], ...]:
    """Return a value that changes whenever the daily file at `path` is written to."""
    stats = []
    for file_path in (path, path.with_suffix(".db-wal")):
        with suppress(FileNotFoundError):
            stats.append(file_path.stat())
    # A reader creates an empty write-ahead log, which is not a change.
    return tuple((stat.st_size, stat.st_mtime_ns) for stat in stats if stat.st_size)
