"""Describes a data version: its batches, and which rows of their partitions are current.

The field names of these models are stored, and are part of digests.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import ValidationError

from oddmill.base_model import FrozenModel, omit_if_default
from oddmill.errors import IntegrityError
from oddmill.io.files import hash_json, read_json, write_json

INDEX_FILE_NAME = "index.json"
# The origin of the batches of labelled rows that the source does not contain.
LABELS_ORIGIN = "labelled rows"

type PartitionRanges = dict[str, list[tuple[int, int]]]
"""Ranges of rows, by the SHA-256 of their partition."""


def merge_partition_ranges(all_ranges: Iterable[PartitionRanges]) -> PartitionRanges:
    """Concatenate the ranges of each partition in `all_ranges`. They are not sorted or joined."""
    merged: PartitionRanges = {}
    for partition_ranges in all_ranges:
        for digest, ranges in partition_ranges.items():
            merged.setdefault(digest, []).extend(ranges)
    return merged


class StoredFile(FrozenModel):
    """An immutable data file. `md5` is its name in DVC's cache."""

    batch: str
    sha256: str
    md5: str
    rows: int

    suffix: ClassVar[str]

    @property
    def file_name(self) -> str:
        return f"{self.batch}-{self.sha256[:12]}{self.suffix}"


class ArchiveFile(StoredFile):
    """A zip archive of `rows` images or clips."""

    suffix = ".zip"


class Partition(StoredFile):
    """One Parquet file, and in `packs` the archives of the files that its rows describe.

    If `usual_roles` is true, every row has the default split of its key, so no lookup is needed.
    """

    packs: tuple[ArchiveFile, ...] = omit_if_default(())
    usual_roles: bool = omit_if_default(False)

    suffix = ".parquet"

    @property
    def stored_files(self) -> list[StoredFile]:
        return [self, *self.packs]


def read_partition_index(directory: Path) -> list[Partition]:
    """Return every partition that is stored in `directory`, in order of arrival.

    Raises:
        IntegrityError: The index is invalid.
    """
    path = directory / INDEX_FILE_NAME
    try:
        stored = read_json(path) if path.exists() else []
        return [Partition.model_validate(partition) for partition in stored]
    except ValidationError:
        raise IntegrityError(f"{path} was altered", code="altered_file") from None


def write_partition_index(directory: Path, partitions: list[Partition]) -> None:
    """Replace the index in `directory` with `partitions`."""
    write_json(directory / INDEX_FILE_NAME, [partition.model_dump() for partition in partitions])


class PartitionSlice(Partition):
    """A partition, and in `kept` the ranges of its rows that the source still contains."""

    kept: list[tuple[int, int]]

    @property
    def current_row_count(self) -> int:
        return sum(stop - start for start, stop in self.kept)


class Batch(FrozenModel):
    """Rows that arrived together. An unreadable file has no parts, and its error in `fault`."""

    id: str
    origin: str
    parts: list[PartitionSlice] = []
    fault: str | None = None

    @property
    def row_count(self) -> int:
        return sum(part.current_row_count for part in self.parts)

    def has_new_rows(self, earlier: Batch) -> bool:
        """Return whether any partition has more current rows than in the `earlier` state."""
        counts = {part.sha256: part.current_row_count for part in earlier.parts}
        return any(part.current_row_count > counts.get(part.sha256, 0) for part in self.parts)

    @property
    def digest(self) -> str:
        return hash_json(self.model_dump(exclude={"origin"}))


class SourceTableState(FrozenModel):
    """The result of reading one source table, which is not read again until it changes.

    Attributes:
        rows: The stored rows that the table contains.
        unused: The names of its columns that the schema lacks.
        has_labels: Whether it has the label column.
        labeled_row_keys: The keys of the recorded labels that apply to its rows.
    """

    rows: PartitionRanges = {}
    unused: list[str] = omit_if_default([])
    has_labels: bool = omit_if_default(False)
    labeled_row_keys: list[str] = omit_if_default([], "judged")


class Snapshot(FrozenModel):
    """The state of the source after an ingest.

    Attributes:
        reading: A digest of the settings and code with which the source was read.
        sources: The digest of each table, by name.
        batches: In order of arrival.
        latest: The ids of the batches that the last change added or extended.
        block: For a sequence, the duration of a block of rows that share a split key.
    """

    reading: str = ""
    sources: dict[str, str] = {}
    batches: list[Batch] = []
    latest: list[str] = []
    unused_columns: list[str] = []
    tables: dict[str, SourceTableState] = {}
    block: float | None = omit_if_default(None)


class AdmittedBatch(Batch):
    """`left_out` are ranges of its current rows that are quarantined or too old."""

    left_out: list[tuple[int, int]] = []


class AdmittedDataset(FrozenModel):
    """The batches of a snapshot that passed validation or that a user accepted.

    `drawn` is true if training samples them, and false in records of releases that read all rows.
    """

    batches: list[AdmittedBatch]
    drawn: bool = False

    @property
    def digest(self) -> str:
        return hash_json([batch.digest for batch in self.batches])

    @property
    def row_count(self) -> int:
        left_out = (stop - start for batch in self.batches for start, stop in batch.left_out)
        return sum(batch.row_count for batch in self.batches) - sum(left_out)

    @property
    def training_batch_ids(self) -> set[str]:
        """The ids of the batches that are used for training whole, not only their labelled rows."""
        return {batch.id for batch in self.batches if batch.origin != LABELS_ORIGIN}

    @property
    def partitions(self) -> list[PartitionSlice]:
        return [part for batch in self.batches for part in batch.parts]

    @property
    def stored_files(self) -> list[StoredFile]:
        files = (file for part in self.partitions for file in part.stored_files)
        return list({file.sha256: file for file in files}.values())


class BatchCheck(FrozenModel):
    """The outcome of validating a batch. It is trained on if `status` is admitted or accepted.

    `code` identifies the check that holds it.
    """

    id: str
    origin: str
    rows: int
    status: Literal["admitted", "accepted", "invalid", "held", "excluded"]
    reasons: list[str] = []
    code: str | None = omit_if_default(None)
    expectations: int = 0
    quarantined: int = 0
