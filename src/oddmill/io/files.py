"""Digests, canonical JSON and atomic writes."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oddmill.errors import IntegrityError


def encode_canonical_json(value: Any) -> bytes:
    """Encode `value` as JSON with sorted keys, no whitespace and only ASCII."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def hash_bytes(content: bytes) -> str:
    """Return the hexadecimal SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()


def hash_json(value: Any) -> str:
    """Return the hexadecimal SHA-256 of the canonical JSON of `value`."""
    return hash_bytes(encode_canonical_json(value))


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    """Return the hexadecimal digest of the file at `path`, by a `hashlib` algorithm."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def read_verified_bytes(path: Path, expected_digest: str) -> bytes:
    """Return the content of `path`.

    Raises:
        IntegrityError: The file is missing, or its SHA-256 is not `expected_digest`.
    """
    if not path.is_file():
        raise IntegrityError(f"{path} is missing", code="missing_file")
    content = path.read_bytes()
    if hash_bytes(content) != expected_digest:
        raise IntegrityError(
            f"{path} was altered: its SHA-256 is no longer {expected_digest[:12]}",
            code="altered_file",
        )
    return content


def sync_files(paths: Iterable[Path]) -> None:
    """Flush the files at `paths` to disk."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds.

    With `durable`, the file is flushed to disk before the rename.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        if durable:
            sync_files([temporary_path])
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, unless the file already has that content."""
    if path.is_file() and path.read_bytes() == content:
        return
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def encode_json(value: Any) -> bytes:
    """Encode `value` as indented JSON in UTF-8, with a final newline."""
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode() + b"\n"


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_bytes(path, encode_json(value))


def read_json(path: Path) -> Any:
    """Return the JSON value in `path`. Raises `IntegrityError` if it is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise IntegrityError(f"{path} is not valid JSON: {error}", code="invalid_json") from error


def recreate_directory(directory: Path) -> Path:
    """Replace `directory` with an empty one, and return it."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory
