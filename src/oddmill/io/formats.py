"""The file extensions of tables."""

from pathlib import Path

FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".xlsx": "xlsx",
}
# The name of the one table that a database source provides.
QUERY_TABLE_NAME = "the query"
COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}


def detect_table_format(path: Path) -> str | None:
    """Return the format that the extension of `path` implies, ignoring a compression suffix."""
    suffix = path.suffix.lower()
    return FORMAT_BY_SUFFIX.get(
        Path(path.stem).suffix.lower() if suffix in COMPRESSION_BY_SUFFIX else suffix
    )
