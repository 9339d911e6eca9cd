"""The source of a project's rows: a file, a directory of files, or a database query."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from oddmill.errors import DataError, SettingsError, SourceError
from oddmill.io.digest_cache import hash_file_cached
from oddmill.io.formats import FORMAT_BY_SUFFIX, QUERY_TABLE_NAME, detect_table_format
from oddmill.io.parse_options import ParseOptions
from oddmill.io.spool import Spool
from oddmill.progress import track_row_progress

# The readers are imported on use, since an unchanged `run` must not load pandas or SQLAlchemy.
if TYPE_CHECKING:
    from oddmill.io.table import Table


def is_database(location: str) -> bool:
    """Return whether `location` is a database URL, or an environment variable that holds one."""
    return "://" in location or location.startswith("${")


@contextmanager
def prefix_errors_with_table(table_name: str) -> Iterator[None]:
    """Make the message of any `DataError` in the block start with `table_name`."""
    try:
        yield
    except DataError as error:
        if str(error).startswith(table_name):
            raise
        raise type(error)(f"{table_name}: {error}", code=error.code) from error


@dataclass
class Source:
    """A set of named tables.

    Attributes:
        location: A database URL, or a path relative to `base_directory`.
        query: The SQL statement, for a database.
        excluded_paths: What to skip inside a source directory.
        cache_directory: Where the digests of files are cached.
    """

    location: str
    base_directory: Path
    parse_options: ParseOptions
    query: str | None = None
    expected_columns: Sequence[str] = ()
    excluded_paths: Collection[Path] = ()
    cache_directory: Path | None = None

    @cached_property
    def digests(self) -> dict[str, str]:
        """The SHA-256 of each table's content, by table name."""
        if is_database(self.location):
            from oddmill.io.sql import hash_query_result

            return {QUERY_TABLE_NAME: hash_query_result(self._query_result)}
        return {
            name: hash_file_cached(path, self.cache_directory)
            for name, path in self._table_paths.items()
        }

    @property
    def table_names(self) -> list[str]:
        return [QUERY_TABLE_NAME] if is_database(self.location) else list(self._table_paths)

    def iter_chunks(self, name: str) -> Iterator[Table]:
        """Read the table `name` in chunks. There is at least one, which may have no rows."""
        from oddmill.io.readers import attach_dialect, read_chunks

        if is_database(self.location):
            return attach_dialect(self._query_result.__iter__, self.parse_options)
        return read_chunks(self._table_paths[name], name, self.parse_options, self.expected_columns)

    @cached_property
    def _query_result(self) -> Spool[Table]:
        """The query runs once, so that its digest describes exactly the rows that are read."""
        from oddmill.io.sql import read_query

        if not self.query:
            raise SettingsError(
                "a database source needs a query: pass --query or set data.query",
                code="missing_setting",
            )
        spool: Spool[Table] = Spool(
            self.base_directory if self.base_directory.is_dir() else Path(tempfile.gettempdir())
        )
        chunks = read_query(self.location, self.query)
        for chunk in track_row_progress(chunks, lambda table: len(table.frame)):
            spool.append(chunk)
        return spool

    @cached_property
    def _table_paths(self) -> dict[str, Path]:
        root = (self.base_directory / Path(self.location).expanduser()).resolve()
        if not root.exists():
            raise SourceError(f"{root} does not exist", code="missing_source")
        if not root.is_dir():
            return {root.name: root}
        paths = {
            path.relative_to(root).as_posix(): path
            for path in sorted(root.rglob("*"))
            if path.is_file() and self._is_table(path, root)
        }
        if not paths:
            formats = ", ".join(FORMAT_BY_SUFFIX)
            raise SourceError(
                f"{root} contains no tables; the supported formats are {formats}",
                code="empty_source",
            )
        return paths

    def _is_table(self, path: Path, root: Path) -> bool:
        is_hidden = any(part.startswith((".", "~$", "_")) for part in path.relative_to(root).parts)
        is_excluded = any(path.is_relative_to(excluded) for excluded in self.excluded_paths)
        # In a directory of tables, a .txt file is nearly always documentation.
        is_text = path.suffix.lower() == ".txt"
        return bool(detect_table_format(path)) and not (is_text or is_hidden or is_excluded)
