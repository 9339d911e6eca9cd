"""A list on disk, for chunks that are needed again and would not fit in memory."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


class _Pickler(pickle.Pickler):
    # Some database drivers return binary cells as memory views.
    dispatch_table = {memoryview: lambda view: (bytes, (bytes(view),))}


class Spool[T]:
    """An append-only list in a temporary file in `directory`, or in memory if that is None.

    The file has no name, so no other process can write to it and a crash does not leave it behind.
    """

    def __init__(self, directory: Path | None) -> None:
        self._entries: list[Any] = []
        self._file: IO[bytes] | None = None
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def append(self, item: T) -> int:
        """Append `item`, and return its index."""
        self._entries.append(self._file.seek(0, os.SEEK_END) if self._file else item)
        if self._file:
            _Pickler(self._file, pickle.HIGHEST_PROTOCOL).dump(item)
        return len(self._entries) - 1

    def __getitem__(self, index: int) -> T:
        if self._file is None:
            return self._entries[index]
        self._file.seek(self._entries[index])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self._entries)))
