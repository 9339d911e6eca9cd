"""A file-backed source, which is read as a table that describes its files: the manifest."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from oddmill.errors import DataError, SourceError
from oddmill.inference.schema import PATH_COLUMN, Schema
from oddmill.io.directories import SampleFile, is_test_split
from oddmill.io.disk_cache import DiskCache
from oddmill.io.files import hash_file, hash_json
from oddmill.io.source_digest import get_cache_version
from oddmill.modalities.files import FileModality, get_file_modality
from oddmill.parallel import run_parallel

if TYPE_CHECKING:
    from oddmill.io.table import Table


@dataclass
class FileSource:
    """Lists and inspects the files of a source.

    Attributes:
        path: A directory, one file, or a table that lists files.
        schema: The schema of the manifest.
        path_column: The column of paths, if `path` is a table.
        excluded_paths: Directories to ignore.
        cache_directory: Caches each file's metadata, so that only new and changed files are opened.
    """

    path: Path
    schema: Schema
    path_column: str | None = None
    excluded_paths: Collection[Path] = ()
    cache_directory: Path | None = None

    @property
    def table_names(self) -> list[str]:
        return [self.path.name]

    @cached_property
    def digests(self) -> dict[str, str]:
        """The manifest's digest, by table name. It changes with any file's size or timestamps."""
        listing_digest = hash_file(self.path) if self.path_column else None
        return {self.path.name: hash_json([listing_digest, self._file_signatures])}

    @cached_property
    def files(self) -> list[SampleFile]:
        """All files, including masks. Those that a table lists may not exist."""
        if not self.path.exists():
            raise SourceError(f"{self.path} does not exist", code="missing_source")
        if not self.path_column:
            return self._modality.list_files(self.path, self.excluded_paths)
        names = self._listing.get_raw_column(self.path_column)
        if names is None:
            raise DataError(
                f"{self.path.name}: column {self.path_column!r} is missing", code="missing_column"
            )
        raw_splits = self._listing.get_raw_column("split") or [""] * len(names)
        splits = [(split or "").lower() for split in raw_splits]
        is_test_set = {split: is_test_split(split, splits) for split in set(splits)}
        return [
            SampleFile(
                name or "",
                self.path.parent / (name or "").replace("\\", "/"),
                None,
                is_test_set[split],
            )
            for name, split in zip(names, splits, strict=True)
        ]

    @cached_property
    def sample_files(self) -> list[SampleFile]:
        """The `files` that are data, as opposed to annotations such as masks."""
        adapter = self._modality.get_data_adapter()
        return [file for file in self.files if adapter.is_sample(file)]

    def get_file_segments(self) -> dict[str, str | None] | None:
        """Return each file's value of `per`: its top directory or, in a table, that column.

        The result is None if the table lacks the column.
        """
        if not self.path_column:
            return {file.name: file.top_directory for file in self.files}
        values = self._listing.get_raw_column(self.schema.per)
        names = (file.name for file in self.files)
        return None if values is None else dict(zip(names, values, strict=True))

    def iter_chunks(self, name: str) -> Iterator[Table]:
        """Yield the manifest, which is one chunk."""
        yield self.read_manifest(name)

    def read_manifest(self, name: str, max_files: int | None = None) -> Table:
        """Return the manifest as the table `name`, for all files or `max_files` evenly spaced."""
        from oddmill.modalities.files.manifest import build_manifest

        if max_files:
            selection = slice(None, None, math.ceil(len(self.files) / max_files) or 1)
        else:
            selection = slice(max_files)
        listing = self._listing.frame.iloc[selection] if self.path_column else None
        files = self.files[selection]
        metadata = self._load_metadata(selection)
        return build_manifest(name, self.schema, files, metadata, self.cache_directory, listing)

    @property
    def _modality(self) -> FileModality:
        return get_file_modality(self.schema.modality)

    @cached_property
    def _listing(self) -> Table:
        from oddmill.io.readers import read_table_file

        return read_table_file(
            self.path, self.path.name, self.schema.spelling, [self.path_column or PATH_COLUMN]
        )

    @cached_property
    def _file_signatures(self) -> list[str]:
        return [f"{file.name!a} {_get_stat_signature(file.path)}" for file in self.files]

    def _load_metadata(self, selection: slice) -> list[dict[str, Any]]:
        """Return the metadata of `files[selection]`, opening only those that are not cached."""
        from oddmill.modalities.files.manifest import read_file_metadata

        cache: DiskCache[dict[str, dict[str, Any]]] = DiskCache(
            self.cache_directory,
            read=lambda path: orjson.loads(path.read_bytes()),
            write=lambda path, value: path.write_bytes(orjson.dumps(value)),
        )
        entry_name = self._get_cache_entry_name()
        metadata = cache.get(entry_name) or {}
        signatures = self._file_signatures[selection]
        uncached_files = {
            signature: file
            for signature, file in zip(signatures, self.files[selection], strict=True)
            if signature not in metadata
        }
        results = run_parallel(
            lambda file: read_file_metadata(file, self.schema, self.cache_directory),
            uncached_files.values(),
            "file",
        )
        metadata.update(zip(uncached_files, results, strict=True))
        if uncached_files:
            cache.put(entry_name, {signature: metadata[signature] for signature in signatures})
        return [metadata[signature] for signature in signatures]

    def _get_cache_entry_name(self) -> str:
        """Return a name that changes with the decoding options and with the decoder's code."""
        adapter = self._modality.get_data_adapter()
        options = self.schema.model_dump(include={"modality", "imaging", "spelling"})
        code_version = get_cache_version(
            "oddmill.modalities.files.manifest", type(adapter).__module__, *adapter.decoder_modules
        )
        return f"files-{hash_json([options, code_version])[:12]}.json"


def _get_stat_signature(path: Path) -> str:
    """Return a string that changes with the size or timestamps of the files at `path`."""
    try:
        if path.is_dir():
            files = (file for file in sorted(path.iterdir()) if file.is_file())
            return hash_json([_get_stat_signature(file) for file in files])
        stat = path.stat()
    except OSError, ValueError:
        return "absent"
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
