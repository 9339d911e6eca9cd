"""A project's files in S3 or in a shared directory, addressed by keys relative to its URL."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from oddmill.errors import IntegrityError, OddmillError, ServiceError
from oddmill.io.files import atomic_write, hash_file
from oddmill.settings.services import ServiceSettings

# s3fs tries each request five times itself, so botocore's retries would multiply the wait.
_S3_OPTIONS = {
    "use_listings_cache": False,
    "config_kwargs": {"retries": {"mode": "standard", "total_max_attempts": 2}},
}
_MAX_WORKERS = 8


class Storage:
    """The files below `url`. Methods raise `ServiceError` if the storage is unavailable."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._is_s3 = url.startswith("s3://")
        options = _S3_OPTIONS if self._is_s3 else {"auto_mkdir": True}
        self._filesystem, self._root = fsspec.url_to_fs(url, **options)

    def exists(self, key: str) -> bool:
        with self.translate_errors():
            return self._filesystem.exists(self._get_path(key))

    def read_bytes(self, key: str) -> bytes | None:
        """Return the content at `key`, or None if there is none."""
        with self.translate_errors(), suppress(FileNotFoundError):
            return self._filesystem.cat_file(self._get_path(key))
        return None

    def write_bytes(self, key: str, content: bytes) -> None:
        with self._open_for_write(key) as path:
            self._filesystem.pipe_file(path, content)

    def upload_files(self, files: Mapping[str, Path]) -> None:
        """Upload each local path in `files` to its key, in parallel."""

        def upload_file(key: str) -> None:
            with self._open_for_write(key) as path:
                self._filesystem.put_file(str(files[key]), path)

        with ThreadPoolExecutor(_MAX_WORKERS) as pool:
            list(pool.map(upload_file, files))

    def download_file(self, key: str, target: Path, digest: str) -> None:
        """Download `key` to `target` atomically.

        Raises:
            IntegrityError: The object is missing, or its SHA-256 is not `digest`.
        """
        with atomic_write(target) as temporary_path:
            with self.translate_errors(), suppress(FileNotFoundError):
                self._filesystem.get_file(self._get_path(key), str(temporary_path))
            actual = hash_file(temporary_path) if temporary_path.exists() else None
            if error := self._check_digest(key, actual, digest):
                raise error

    def find_integrity_errors(self, digests: Mapping[str, str]) -> dict[str, IntegrityError]:
        """Return an error for each key of `digests` that is missing or has another SHA-256.

        The objects are streamed, and not stored locally.
        """

        def check_object(key: str) -> IntegrityError | None:
            actual = None
            with (
                self.translate_errors(),
                suppress(FileNotFoundError),
                self._filesystem.open(self._get_path(key), block_size=8 << 20) as file,
            ):
                actual = hashlib.file_digest(file, "sha256").hexdigest()
            return self._check_digest(key, actual, digests[key])

        with ThreadPoolExecutor(_MAX_WORKERS) as pool:
            results = zip(digests, pool.map(check_object, digests), strict=True)
            return {key: error for key, error in results if error}

    def list_keys(self, prefix: str) -> set[str]:
        """Return the keys below `prefix`, without those of unfinished writes."""
        with self.translate_errors():
            paths = self._filesystem.find(self._get_path(prefix))
        keys = (path.removeprefix(f"{self._root}/") for path in paths)
        return {key for key in keys if "/.partial-" not in key}

    def delete_keys(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self.translate_errors(), suppress(FileNotFoundError):
                self._filesystem.rm_file(self._get_path(key))

    def _get_path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def _check_digest(self, key: str, actual: str | None, expected: str) -> IntegrityError | None:
        if actual is None:
            return IntegrityError(f"{self.url}/{key} is missing", code="missing_file")
        if actual != expected:
            return IntegrityError(
                f"{self.url}/{key} was altered: its SHA-256 is no longer {expected[:12]}",
                code="altered_file",
            )
        return None

    @contextmanager
    def _open_for_write(self, key: str) -> Iterator[str]:
        """Yield the path to write. S3 writes are atomic; a directory needs a rename."""
        with self.translate_errors():
            if self._is_s3:
                yield self._get_path(key)
            else:
                with atomic_write(Path(self._get_path(key))) as temporary_path:
                    yield str(temporary_path)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert other libraries' errors into a `ServiceError` that names the storage."""
        try:
            yield
        except OddmillError:
            raise
        except Exception as error:
            # s3fs propagates the errors of botocore and aiohttp, which share no base class.
            reason = str(error) or type(error).__name__
            if self._is_s3 and (isinstance(error, PermissionError) or "credentials" in str(error)):
                reason += f"; {ServiceSettings.get_credentials_hint('storage')}"
            raise ServiceError(
                f"services.storage ({self.url}) cannot be used: {reason}",
                code="service_unavailable",
            ) from None
