"""The base classes of modalities whose rows are files, or parts of files."""

from abc import abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from oddmill.errors import SourceError
from oddmill.io.directories import SampleFile, list_sample_files
from oddmill.modality import Modality, get_modality

if TYPE_CHECKING:
    from oddmill.modalities.files.adapter import FileAdapter

# Unlike the rows of a table, one unreadable file does not imply that the others are invalid.
FILE_CONFIG_DEFAULTS = {"validation": {"max_quarantined": 0.5}}


class FileModality(Modality):
    """A modality whose `traits` give a `file_noun` and `file_suffixes`.

    Attributes:
        detection_weight: The weight of each of its files when `init` detects the modality.
        min_files_among_tables: The minimum file count to detect it in a directory that has tables.
        identifying_setting: A key of the `data` section that implies this modality.
    """

    dependencies: ClassVar[tuple[str, ...]] = ("oddmill.modalities.files",)
    detection_weight: ClassVar[int] = 1
    min_files_among_tables: ClassVar[int] = 1
    identifying_setting: ClassVar[str | None] = None

    @abstractmethod
    def get_data_adapter(self) -> FileAdapter:
        """Return the component that ingests and validates these files."""

    def list_files(self, path: Path, skip: Collection[Path] = ()) -> list[SampleFile]:
        """Return the files at or below `path`, outside the directories in `skip`.

        Raises:
            SourceError: The directory has no file with one of the modality's extensions.
        """
        if path.is_file():
            return [SampleFile(path.name, path)]
        files = list_sample_files(path, self.traits.file_suffixes, skip)
        if not files:
            raise SourceError(f"{path} contains no {self.traits.file_noun}s", code="empty_source")
        return files


def get_file_modality(name: str) -> FileModality:
    """Return the registered modality `name`, which must be file-backed."""
    modality = get_modality(name)
    assert isinstance(modality, FileModality)
    return modality
