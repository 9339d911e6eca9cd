"""The copies of each data file: in the project, in DVC's cache and in DVC's remote."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from oddmill.dataset.snapshot import ArchiveFile, Partition, StoredFile
from oddmill.errors import IntegrityError
from oddmill.integrations.dvc import DVC_REMOTE_PREFIX, get_dvc_object_path
from oddmill.io.digest_cache import hash_file_cached
from oddmill.io.files import atomic_write
from oddmill.project.context import Project
from oddmill.project.paths import safe_join


def get_local_copy_paths(project: Project, file: StoredFile) -> tuple[Path, Path]:
    """Return the paths of `file` in the project and in DVC's cache."""
    cached = safe_join(project.root / ".dvc/cache", get_dvc_object_path(file))
    return safe_join(project.paths.batches, file.file_name), cached


def get_remote_key(file: StoredFile) -> str:
    return f"{DVC_REMOTE_PREFIX}/{get_dvc_object_path(file)}"


def push_data_files(project: Project, files: Iterable[StoredFile]) -> None:
    """Upload the `files` that the remote lacks, if there is a remote."""
    if project.storage:
        remote_keys = project.storage.list_keys(DVC_REMOTE_PREFIX)
        missing_files = [file for file in files if get_remote_key(file) not in remote_keys]
        project.storage.upload_files(
            {get_remote_key(file): get_verified_copy(project, file) for file in missing_files}
        )


def find_integrity_errors(
    project: Project, file: StoredFile, cache: Path | None = None
) -> list[IntegrityError]:
    """Return an error for each altered local copy of `file`, or one if no copy can exist.

    DVC checks out an altered object without an error, so both copies are hashed. `cache` is the
    directory of the digest cache.
    """
    paths = [path for path in get_local_copy_paths(project, file) if path.is_file()]
    if not paths and not project.storage:
        message = f"{project.paths.batches / file.file_name} was removed, also from DVC's cache"
        return [IntegrityError(message, code="missing_file")]
    altered = [path for path in paths if hash_file_cached(path, cache) != file.sha256]
    has_intact_copy = len(altered) < len(paths)
    remedy = "; delete it, and the next run restores it from its copy" if has_intact_copy else ""
    return [
        IntegrityError(
            f"{path} (data of batch {file.batch}) was altered{remedy}", code="altered_file"
        )
        for path in altered
    ]


def get_verified_copy(project: Project, file: StoredFile) -> Path:
    """Return a local path of `file`, downloading it if necessary.

    Raises:
        IntegrityError: The file is missing, or one of its copies is altered.
    """
    if not any(path.is_file() for path in get_local_copy_paths(project, file)):
        project.fetch_data_file(file)
    if errors := find_integrity_errors(project, file, project.paths.cache):
        raise IntegrityError("\n".join(map(str, errors)), code=errors[0].code)
    return next(path for path in get_local_copy_paths(project, file) if path.is_file())


def restore_partition(project: Project, partition: Partition, directory: Path) -> None:
    """Verify the files of `partition`, and copy them to `directory`.

    Existing archives are skipped: they may be huge, and their members are verified on read.
    """
    for file in partition.stored_files:
        target = directory / file.file_name
        if isinstance(file, ArchiveFile) and target.exists():
            continue
        if (source := get_verified_copy(project, file)) != target:
            with atomic_write(target) as temporary_path:
                shutil.copyfile(source, temporary_path)
