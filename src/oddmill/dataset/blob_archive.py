"""Immutable zip archives of images and clips, in which each member is named by its SHA-256."""

import hashlib
import zipfile
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any

from oddmill.dataset.snapshot import ArchiveFile
from oddmill.errors import IntegrityError, SourceError
from oddmill.inference.blob import Blob
from oddmill.io.files import hash_file, sync_files
from oddmill.progress import track_progress

_MAX_IN_MEMORY_BYTES = 32 << 20
_COPY_CHUNK_BYTES = 1 << 20


class BlobArchive:
    """The archives in `directory`. Results derived from members go to `cache_directory`."""

    def __init__(self, directory: Path, cache_directory: Path | None) -> None:
        self.directory = directory
        self.cache_directory = cache_directory
        self._zip_files: dict[ArchiveFile, zipfile.ZipFile] = {}
        self._verified_digests: set[str] = set()

    def index_members(self, archives: Iterable[ArchiveFile]) -> dict[str, ArchiveFile]:
        """Map the digest of each member of `archives` to the archive that contains it."""
        return {
            digest: archive
            for archive in archives
            for digest in self._open_archive(archive).namelist()
        }

    def get_blob(self, name: str, digest: str, archive: ArchiveFile) -> Blob:
        """Return the member `digest` of `archive`. It is read and verified only when opened."""
        return Blob(name, digest, partial(self._open_member, archive, digest), self.cache_directory)

    def write_archive(self, blobs: list[Blob], batch_id: str) -> ArchiveFile:
        """Write `blobs` atomically to a new archive of the batch `batch_id`.

        Raises:
            SourceError: A blob's content no longer matches its digest.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        # `atomic_write` needs the final name in advance, but that contains the archive's digest.
        temporary_path = self.directory / f".partial-{batch_id}.zip"
        try:
            with zipfile.ZipFile(temporary_path, "w") as zip_file:
                for blob in track_progress(blobs, "file"):
                    _write_member(blob, zip_file)
            sync_files([temporary_path])
            digests = {name: hash_file(temporary_path, name) for name in ("sha256", "md5")}
            archive = ArchiveFile(batch=batch_id, rows=len(blobs), **digests)
            temporary_path.replace(self.directory / archive.file_name)
        finally:
            temporary_path.unlink(missing_ok=True)
        return archive

    def _open_archive(self, archive: ArchiveFile) -> zipfile.ZipFile:
        if archive not in self._zip_files:
            path = self.directory / archive.file_name
            try:
                self._zip_files[archive] = zipfile.ZipFile(path)
            except FileNotFoundError:
                raise IntegrityError(f"{path} is missing", code="missing_file") from None
            except zipfile.BadZipFile:
                raise self._make_altered_error(archive) from None
        return self._zip_files[archive]

    def _open_member(self, archive: ArchiveFile, digest: str) -> IO[bytes]:
        """Verify a member on first use, since hashing a whole archive may take minutes."""
        zip_file = self._open_archive(archive)
        try:
            is_small = zip_file.getinfo(digest).file_size <= _MAX_IN_MEMORY_BYTES
            file: Any = BytesIO(zip_file.read(digest)) if is_small else zip_file.open(digest)
            if digest not in self._verified_digests:
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise self._make_altered_error(archive)
                self._verified_digests.add(digest)
                file.seek(0)
            return file
        except zipfile.BadZipFile:
            raise self._make_altered_error(archive) from None

    def _make_altered_error(self, archive: ArchiveFile) -> IntegrityError:
        return IntegrityError(
            f"{self.directory / archive.file_name} (data of batch {archive.batch}) was altered",
            code="altered_file",
        )


def _write_member(blob: Blob, zip_file: zipfile.ZipFile) -> None:
    hasher = hashlib.sha256()
    entry = zipfile.ZipInfo(blob.digest)
    with closing(blob.open()) as source, zip_file.open(entry, "w", force_zip64=True) as member:
        while chunk := source.read(_COPY_CHUNK_BYTES):
            hasher.update(chunk)
            member.write(chunk)
    if hasher.hexdigest() != blob.digest:
        raise SourceError(
            f"{blob.name} changed while it was being read; run again", code="source_changed"
        )
