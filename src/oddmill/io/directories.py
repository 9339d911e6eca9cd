"""Lists the images or clips in a directory, and derives labels and splits from their paths."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

NORMAL_LABEL = "good"

_NORMAL_DIRECTORIES = frozenset(["good", "ok", "normal"])
_UNLABELLED_DIRECTORIES = re.compile(r"train(ing)?|unlabell?ed|unknown|unsorted")
_TEST_DIRECTORIES = re.compile(r"test(ing)?(_\w+)?|val|valid|validation")
_MASK_DIRECTORIES = re.compile(r"(.*[ _-])?(ground[ _-]?truths?|gt)|masks?|annotations?")
_MASK_NAME = re.compile(r".*[ _.-](mask|gt|label)|mask([ _.-].*)?")


class SampleFile(NamedTuple):
    """One image or clip in a source directory.

    Attributes:
        name: Its path relative to the source directory.
        path: Its path on disk.
        label: None, `NORMAL_LABEL` or the type of defect.
        is_test_set: Whether it is in a test directory.
        may_be_mask: Whether it is named like a mask. Its pixels decide whether it is one.
    """

    name: str
    path: Path
    label: str | None = None
    is_test_set: bool = False
    may_be_mask: bool = False

    @property
    def top_directory(self) -> str | None:
        """The first directory in `name`, if there is one."""
        directory, separator, _ = self.name.partition("/")
        return escape_filename(directory) if separator else None


def list_visible_files(directory: Path, skip: Collection[Path] = ()) -> list[str]:
    """Return the sorted relative paths of all files below `directory`, following symlinks.

    Hidden files, system directories, editors' lock files and the directories in `skip` are omitted.
    """
    names: list[str] = []
    visited = {path.resolve() for path in skip}
    for root, subdirectories, files in os.walk(directory, followlinks=True):
        current = Path(root)
        if current.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(current.resolve())
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith((".", "__", "@"))
        )
        prefix = "" if current == directory else f"{current.relative_to(directory).as_posix()}/"
        names += [prefix + name for name in files if not name.startswith((".", "~$"))]
    return sorted(names)


def list_sample_files(
    directory: Path, suffixes: Collection[str], skip: Collection[Path] = ()
) -> list[SampleFile]:
    """Return the files below `directory` that have one of `suffixes`, outside mask directories.

    Each sibling of a directory `good` names a type of defect. A `good` without such siblings gives
    no label, since most unlabelled data has that layout. The directories in `skip` are omitted.
    """
    names = map(PurePosixPath, list_visible_files(directory, skip))
    files = [file for file in names if file.suffix.lower() in suffixes]
    mask_directories = {
        f.parent
        for f in files
        if any(_MASK_DIRECTORIES.fullmatch(p) for p in _get_lowercase_parts(f.parent))
    }
    files = [file for file in files if file.parent not in mask_directories]
    children: dict[PurePosixPath, set[str]] = {}
    for parent in {file.parent for file in files}:
        for ancestor in (parent, *parent.parents):
            children.setdefault(ancestor.parent, set()).update(_get_lowercase_parts(ancestor)[-1:])
    metadata = {
        parent: _infer_label_and_split(parent, children)
        for parent in {file.parent for file in files}
    }
    jpeg_stems = {f.with_suffix("") for f in files if f.suffix.lower() in (".jpg", ".jpeg")}

    def may_be_mask(file: PurePosixPath) -> bool:
        has_matching_jpeg = (
            file.suffix.lower() in (".png", ".bmp") and file.with_suffix("") in jpeg_stems
        )
        return has_matching_jpeg or bool(_MASK_NAME.fullmatch(file.stem.lower()))

    return [SampleFile(str(f), directory / f, *metadata[f.parent], may_be_mask(f)) for f in files]


def is_test_split(name: str, siblings: Collection[str]) -> bool:
    """Return whether the lower-case directory or split `name` is a test set.

    That requires a training set among its `siblings`.
    """
    return bool(_TEST_DIRECTORIES.fullmatch(name)) and (
        "train" in siblings or "training" in siblings
    )


def escape_filename(name: str) -> str:
    """Return `name` with backslash escapes for the bytes that are not valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _get_lowercase_parts(directory: PurePosixPath) -> list[str]:
    return [part.lower() for part in directory.parts]


def _infer_label_and_split(
    directory: PurePosixPath, children: dict[PurePosixPath, set[str]]
) -> tuple[str | None, bool]:
    label = None
    is_test_set = False
    for ancestor in [*reversed(directory.parents), directory][1:]:
        name = ancestor.name.lower()
        siblings = children[ancestor.parent]
        class_names = {
            sibling
            for sibling in siblings
            if not (
                _UNLABELLED_DIRECTORIES.fullmatch(sibling) or _TEST_DIRECTORIES.fullmatch(sibling)
            )
        }
        is_test_set |= is_test_split(name, siblings)
        if (
            name in class_names
            and class_names & _NORMAL_DIRECTORIES
            and class_names - _NORMAL_DIRECTORIES
        ):
            label = NORMAL_LABEL if name in _NORMAL_DIRECTORIES else name
    return label, is_test_set
