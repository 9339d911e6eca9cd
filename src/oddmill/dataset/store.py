"""Writes and reads immutable Parquet partitions."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from oddmill.dataset.blob_archive import BlobArchive
from oddmill.dataset.ranges import ranges_to_mask
from oddmill.dataset.rows import BLOB
from oddmill.dataset.sample_cache import create_sample_cache
from oddmill.dataset.snapshot import AdmittedDataset, ArchiveFile, Batch, Partition, StoredFile
from oddmill.inference.blob import Blob
from oddmill.inference.schema import PATH_COLUMN, SHA256_COLUMN
from oddmill.io.digest_cache import hash_file_cached
from oddmill.io.files import hash_bytes, hash_json, read_verified_bytes, write_bytes

SAMPLE_ROWS = 20_000
# It must differ from the seeds of simulated data, or a sample would correlate with the values.
SAMPLE_SEED = 0x0DD_3111_5EED

# A larger dictionary of measurements doubles the write time, and makes the file no smaller.
_MAX_DICTIONARY_BYTES = 1 << 15


class PartitionStore:
    """A directory of partitions and their archives. Every read verifies the content's digest.

    Args:
        directory: Where the files are stored.
        cache_directory: Where derived results are cached.
        fetch: Called to restore a partition or an archive that is missing from `directory`.
    """

    def __init__(
        self,
        directory: Path,
        cache_directory: Path | None = None,
        fetch: Callable[[StoredFile], None] | None = None,
    ) -> None:
        self.directory = directory
        self.cache_directory = cache_directory
        self.sample_cache = create_sample_cache(cache_directory)
        self._fetch = fetch
        self._blob_archive = BlobArchive(directory, cache_directory)

    def write_partition(
        self,
        rows: pd.DataFrame,
        batch_id: str | None,
        existing_partitions: Sequence[Partition] = (),
    ) -> Partition:
        """Store `rows` in the batch `batch_id`, or in a new batch that is named by their digest.

        Their blobs are archived too, except those that `existing_partitions` already have.
        """
        table = pa.Table.from_pandas(rows.drop(columns=BLOB, errors="ignore"), preserve_index=False)
        buffer = pa.BufferOutputStream()
        # As one chunk, so that the bytes do not depend on how the rows were read.
        pyarrow.parquet.write_table(
            table.combine_chunks(),
            buffer,
            compression="zstd",
            dictionary_pagesize_limit=_MAX_DICTIONARY_BYTES,
        )
        content = buffer.getvalue().to_pybytes()
        digest = hash_bytes(content)
        batch_id = batch_id or digest[:8]
        archives: tuple[ArchiveFile, ...] = ()
        if BLOB in rows:
            archives = self._archive_blobs(rows[BLOB].dropna(), batch_id, existing_partitions)
        partition = Partition(
            batch=batch_id,
            sha256=digest,
            md5=hashlib.md5(content, usedforsecurity=False).hexdigest(),
            rows=len(rows),
            packs=archives,
        )
        write_bytes(self.directory / partition.file_name, content)
        return partition

    def read_partition(
        self, partition: Partition, columns: Collection[str] | None = None
    ) -> pd.DataFrame:
        """Read those `columns` that `partition` has. For None, read all, and add the blobs.

        Raises:
            IntegrityError: The file is missing or was altered.
        """
        if columns is not None:
            with self._open_partition(partition) as file:
                names = [name for name in file.schema_arrow.names if name in columns]
                rows = file.read(names).to_pandas()
            return rows if names else pd.DataFrame(index=pd.RangeIndex(partition.rows))
        content = read_verified_bytes(self._fetch_file(partition), partition.sha256)
        rows = pyarrow.parquet.ParquetFile(pa.BufferReader(content)).read().to_pandas()
        if partition.packs:
            archives = self._index_archives(partition.packs)
            paths = dict(zip(rows[SHA256_COLUMN], rows[PATH_COLUMN], strict=True))
            blobs = {
                digest: self._blob_archive.get_blob(path, digest, archives[digest])
                for digest, path in paths.items()
                if digest in archives
            }
            rows[BLOB] = rows[SHA256_COLUMN].map(blobs).astype(object)
        return rows

    def read_header(self, partition: Partition) -> pd.DataFrame:
        """Return an empty frame with the columns and types of `partition`."""
        with self._open_partition(partition) as file:
            return file.schema_arrow.empty_table().to_pandas()

    def iter_chunks(
        self,
        batch: Batch,
        excluded: Sequence[tuple[int, int]] | np.ndarray = (),
        columns: Collection[str] | None = None,
    ) -> Iterator[pd.DataFrame]:
        """Yield the current rows of `batch` by partition, indexed by their position in the batch.

        `excluded` gives the rows to skip, as ranges or as a mask. For `columns`, see
        `read_partition`.
        """
        if not isinstance(excluded, np.ndarray):
            excluded = ranges_to_mask(excluded, batch.row_count)
        is_included = ~excluded
        start = 0
        for part in batch.parts:
            indices = np.flatnonzero(is_included[start : start + part.current_row_count])
            if len(indices):
                rows = self.read_partition(part, columns)
                if len(indices) < part.rows:
                    rows = rows.iloc[np.flatnonzero(ranges_to_mask(part.kept, part.rows))[indices]]
                yield rows.set_axis(start + indices)
            start += part.current_row_count
        # Otherwise Arrow retains the memory in its pool, where training cannot use it.
        pa.default_memory_pool().release_unused()

    def read_batch(
        self,
        batch: Batch,
        excluded: Sequence[tuple[int, int]] | np.ndarray = (),
        columns: Collection[str] | None = None,
    ) -> pd.DataFrame:
        """Return the rows of `iter_chunks` as one frame."""
        frames = list(self.iter_chunks(batch, excluded, columns))
        return pd.concat(frames or [self.read_partition(batch.parts[0], columns).iloc[:0]])

    def read_admitted(self, admitted: AdmittedDataset) -> list[pd.DataFrame]:
        """Read every batch whole. This suits images and clips; tables may not fit in memory."""
        return [self.read_batch(batch, batch.left_out) for batch in admitted.batches]

    def sample_batch(self, batch: Batch, excluded: Sequence[tuple[int, int]] = ()) -> pd.DataFrame:
        """As `read_batch`, but limit a table to a fixed uniform sample of `SAMPLE_ROWS` rows."""
        if batch.row_count <= SAMPLE_ROWS or any(part.packs for part in batch.parts):
            return self.read_batch(batch, excluded)

        def read_sample() -> pd.DataFrame:
            rng = np.random.default_rng(SAMPLE_SEED)
            is_skipped = np.ones(batch.row_count, bool)
            is_skipped[rng.choice(batch.row_count, SAMPLE_ROWS, replace=False)] = False
            return self.read_batch(batch, is_skipped)

        digest = hash_json([(part.sha256, part.kept) for part in batch.parts])
        rows = self.sample_cache.get_or_compute(f"sample-{digest[:24]}", read_sample)
        return rows[~ranges_to_mask(excluded, batch.row_count)[rows.index]]

    def _fetch_file(self, file: StoredFile) -> Path:
        """Return the path of `file`, after fetching it if it is missing."""
        path = self.directory / file.file_name
        if self._fetch and not path.exists():
            self._fetch(file)
        return path

    def _open_partition(self, partition: Partition) -> pyarrow.parquet.ParquetFile:
        path = self._fetch_file(partition)
        if path.is_file() and hash_file_cached(path, self.cache_directory) == partition.sha256:
            return pyarrow.parquet.ParquetFile(path)
        content = read_verified_bytes(path, partition.sha256)
        return pyarrow.parquet.ParquetFile(pa.BufferReader(content))

    def _index_archives(self, archives: Collection[ArchiveFile]) -> dict[str, ArchiveFile]:
        for archive in archives:
            self._fetch_file(archive)
        return self._blob_archive.index_members(archives)

    def _archive_blobs(
        self, blobs: Iterable[Blob], batch_id: str, existing_partitions: Sequence[Partition]
    ) -> tuple[ArchiveFile, ...]:
        """Return the archives that contain `blobs`, after writing one for those that are new."""
        unique_blobs = {blob.digest: blob for blob in blobs}
        stored = self._index_archives(
            {archive for partition in existing_partitions for archive in partition.packs}
        )
        reused = (stored[digest] for digest in unique_blobs if digest in stored)
        archives = list({archive.sha256: archive for archive in reused}.values())
        if new_blobs := [blob for digest, blob in unique_blobs.items() if digest not in stored]:
            archives.append(self._blob_archive.write_archive(new_blobs, batch_id))
        return tuple(archives)
