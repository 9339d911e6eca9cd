"""A directory of results that can be computed again."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oddmill.errors import IntegrityError
from oddmill.io.files import atomic_write, read_json, write_json


@dataclass(frozen=True)
class DiskCache[T]:
    """A missing or corrupt entry is a miss, and an entry that cannot be written is skipped.

    Attributes:
        directory: Where the entries are stored. None disables the cache.
        read: Reads an entry's file. It raises `OSError`, `ValueError` or `EOFError` if corrupt.
        write: Writes a value to a path that has the extension of the entry's name.
        max_entries: If set, the least recently used entries beyond this count are deleted.
    """

    directory: Path | None
    read: Callable[[Path], T]
    write: Callable[[Path, T], object]
    max_entries: int | None = None

    def get(self, name: str) -> T | None:
        """Return the entry `name`, if there is one. Its modification time records the use."""
        if self.directory is None:
            return None
        path = self.directory / name
        with suppress(OSError):
            os.utime(path)
        try:
            return self.read(path)
        except OSError, ValueError, EOFError:
            return None

    def put(self, name: str, value: T) -> None:
        """Store `value` as the entry `name`."""
        if self.directory is None:
            return
        with suppress(OSError):
            with atomic_write(self.directory / name, durable=False) as temporary_path:
                self.write(temporary_path, value)
            if self.max_entries:
                paths = sorted(self.directory.iterdir(), key=os.path.getmtime)
                for path in paths[: -self.max_entries]:
                    path.unlink()

    def get_or_compute(self, name: str, compute: Callable[[], T]) -> T:
        """Return the entry `name`. On a miss, store and return the result of `compute`."""
        value = self.get(name)
        if value is None:
            value = compute()
            self.put(name, value)
        return value


def get_or_compute_json(
    path: Path, digest: str, compute: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """Return the object at `path` if it was computed from inputs with this `digest`.

    Otherwise replace it with the result of `compute`, and return that as JSON would read it.
    """
    with suppress(FileNotFoundError, IntegrityError):
        if (stored := read_json(path))["digest"] == digest:
            return stored
    write_json(path, {"digest": digest, **compute()})
    return read_json(path)
