"""The bytes of one image or clip, and a cache of the arrays that are derived from them."""

import base64
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from oddmill.errors import DataError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import SHA256_COLUMN, Schema
from oddmill.io.disk_cache import DiskCache
from oddmill.io.files import hash_bytes, hash_file

_MTIME_RESOLUTION_SECONDS = 2


@dataclass(frozen=True, eq=False)
class Blob:
    """An image or clip in a file, an archive or memory.

    Attributes:
        name: Identifies it in messages.
        digest: The SHA-256 of the bytes. A synthetic anomaly has a distinct digest.
        open: Opens the bytes for reading.
        cache: The directory in which derived arrays are cached, if any.
        transform: Applied after decoding, to make a synthetic anomaly.
    """

    name: str
    digest: str
    open: Callable[[], IO[bytes]]
    cache: Path | None = None
    transform: Callable[[np.ndarray], np.ndarray] | None = None

    @classmethod
    def from_bytes(cls, name: str, content: bytes) -> Self:
        """Return a blob of `content` in memory."""
        return cls(name, hash_bytes(content), lambda: BytesIO(content))

    @classmethod
    def from_request_value(cls, name: str, cell: Any) -> Self:
        """Return a blob of `cell`, which is bytes or base64 and is never treated as a path.

        Raises:
            DataError: `cell` is neither.
        """
        try:
            if not isinstance(cell, bytes):
                cell = base64.b64decode("".join(cell.rpartition(",")[2].split()), validate=True)
        except AttributeError, ValueError:
            raise DataError(
                "the value must be the file's bytes in base64", code="invalid_base64"
            ) from None
        return cls.from_bytes(name, cell)

    @classmethod
    def from_path(cls, name: str, path: Path, digest: str = "", cache: Path | None = None) -> Self:
        """Return a blob of the file at `path`, which is hashed unless its `digest` is passed.

        Raises:
            DataError: The file cannot be read.
        """
        try:
            return cls(name, digest or hash_file(path), lambda: path.open("rb"), cache)
        except OSError as error:
            raise DataError(
                f"{name}: cannot be read: {error.strerror}", code="unreadable_file"
            ) from error

    @contextmanager
    def open_stream(self) -> Iterator[IO[bytes]]:
        """Open the bytes. A `DataError` in the block is prefixed with `name`."""
        try:
            with self.open() as file:
                yield file
        except DataError as error:
            raise DataError(f"{self.name}: {error}", code=error.code) from error

    def get_or_compute(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the result of `compute`, from the cache if there is one.

        `key` must cover every input of `compute` other than the bytes.
        """
        directory = None if self.cache is None else self.cache / key
        cache = DiskCache(directory, _map_array, np.save)
        return cache.get_or_compute(f"{self.digest}.npy", compute)


def _map_array(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r"))


def decode_request_blobs(frame: Any, field: str) -> Any:
    """Return a Series of blobs from the column `field` of `frame`, or from its only column.

    Raises:
        DataError: The column is missing, or a cell is not base64.
    """
    if field not in frame and frame.shape[1] != 1:
        raise DataError(f"column {field!r} is missing", code="missing_column")
    cells = frame[field] if field in frame else frame.iloc[:, 0]
    names = (f"row {row}" for row in range(len(cells)))
    return cells.map(lambda cell: Blob.from_request_value(next(names), cell))


def make_blob_batch(blobs: list[Blob], schema: Schema) -> FeatureBatch:
    """Return a batch with one row for each of `blobs`."""
    digests = np.array([blob.digest for blob in blobs], object)
    source_refs = np.fromiter(blobs, object, len(blobs))
    return FeatureBatch(
        schema, np.empty((len(blobs), 0)), {SHA256_COLUMN: digests}, {}, source_refs
    )


def evict_unused_entries(cache: Path, since: float) -> None:
    """Delete the arrays in `cache` that were last used before the Unix time `since`."""
    since -= _MTIME_RESOLUTION_SECONDS
    for path in cache.glob("*/*.npy"):
        # Another process may be evicting too, or renaming its temporary file.
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < since:
                path.unlink()
