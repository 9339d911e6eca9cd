"""Synchronizes the state between runs through shared storage, so that any host can run next.

A manifest lists each file's SHA-256 and is written last, so readers see a complete state.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from oddmill.dataset.snapshot import INDEX_FILE_NAME, StoredFile, read_partition_index
from oddmill.errors import IntegrityError, OddmillError, ServiceError
from oddmill.io.files import encode_json, hash_file, read_json, write_json
from oddmill.project.context import Project
from oddmill.project.paths import (
    BATCHES_DIRECTORY,
    SNAPSHOT_FILE,
    STATE_DIRECTORY,
    WORK_DIRECTORY,
    safe_join,
)
from oddmill.registry.data_versions import push_data_files
from oddmill.registry.ledger.store import Ledger, parse_head

if TYPE_CHECKING:
    from oddmill.integrations.storage import Storage

_INDEX_FILE = f"{BATCHES_DIRECTORY}/{INDEX_FILE_NAME}"
_SYNCED_FILES = (
    SNAPSHOT_FILE,
    _INDEX_FILE,
    "dvc.lock",
    f"{STATE_DIRECTORY}/batches.json",
    f"{STATE_DIRECTORY}/last-run.json",
)
_SYNCED_DIRECTORIES = (
    f"{WORK_DIRECTORY}/",
    f"{STATE_DIRECTORY}/checks/",
    "reports/data_docs/",
    "reports/quarantine/",
)
_MANIFEST_KEY = "workspace/manifest.json"
_OBJECTS_PREFIX = "workspace/files"
_HEAD_KEY = "ledger/head.json"


@contextmanager
def lock_and_sync(project: Project, notify: Callable[[str], None] | None = None) -> Iterator[None]:
    """Acquire the run lock, pull the state from shared storage, and push it on exit.

    Reentrant. `notify` receives a message if the lock is contended.
    """
    with project.acquire_lock("run", notify) as is_outermost:
        if not (is_outermost and project.storage):
            yield
            return
        _download_state(project, project.storage)
        try:
            yield
        except Exception:
            # Other hosts must see a failed batch, but a failed push must not mask the error.
            with suppress(OddmillError):
                push_state(project)
            raise
        push_state(project)


def pull_state(project: Project) -> None:
    """Update the local state from shared storage, unless a local run holds the lock."""
    if project.storage:
        with project.locks.try_acquire_local("run") as is_acquired:
            if is_acquired:
                _download_state(project, project.storage)


def push_state(project: Project) -> None:
    """Upload the state files and the ledger head. The run lock must be held."""
    push_state_files(project)
    push_ledger_head(project)


def push_state_files(project: Project) -> None:
    """Upload changed state files, after the data files that they refer to."""
    if not project.storage:
        return
    storage = project.storage
    previous = _read_synced_manifest(project)
    files = {name: hash_file(project.root / name) for name in _list_local_files(project)}
    if files != previous:
        if files.get(_INDEX_FILE) != previous.get(_INDEX_FILE):
            push_data_files(project, _list_data_files(project))
        remote_keys = storage.list_keys(_OBJECTS_PREFIX)
        paths_by_key = {
            f"{_OBJECTS_PREFIX}/{digest}": project.root / name for name, digest in files.items()
        }
        storage.upload_files(
            {key: path for key, path in paths_by_key.items() if key not in remote_keys}
        )
        project.locks.check_still_held()
        storage.write_bytes(_MANIFEST_KEY, encode_json(files))
        write_json(_get_synced_manifest_path(project), files)
        # The objects of the previous state remain for concurrent readers.
        storage.delete_keys(
            remote_keys
            - paths_by_key.keys()
            - {f"{_OBJECTS_PREFIX}/{d}" for d in previous.values()}
        )


def push_ledger_head(project: Project) -> None:
    """Copy the ledger head to shared storage, where every host can detect a truncation."""
    if project.storage and project.storage.exists(_MANIFEST_KEY):
        ledger = Ledger(project)
        ledger.verify_head()
        project.storage.write_bytes(
            _HEAD_KEY, ledger.read_database_head().model_dump_json().encode()
        )


def verify_remote_head(project: Project) -> None:
    """Verify the head in shared storage, and store it locally if it is newer."""
    if project.storage and (content := project.storage.read_bytes(_HEAD_KEY)):
        Ledger(project).advance_head_file(parse_head(content, f"{project.storage.url}/{_HEAD_KEY}"))


def _download_state(project: Project, storage: Storage) -> None:
    # This also rejects an unmigrated project, whose files must not be replaced.
    Ledger(project).verify_head()
    verify_remote_head(project)
    files = _read_remote_manifest(storage)
    if not files and Ledger(project).get_state().latest:
        raise ServiceError(
            f"services.storage ({storage.url}) has no files of this project, although the"
            " ledger has versions; check the URL, and that the directory is mounted",
            code="empty_storage",
        )
    if files == _read_synced_manifest(project):
        return
    data_files = _list_data_files(project)
    local_files = _list_local_files(project)
    for name, digest in files.items():
        path = safe_join(project.root, name)
        if name not in local_files or hash_file(path) != digest:
            storage.download_file(f"{_OBJECTS_PREFIX}/{digest}", path, digest)
    if files:
        for name in local_files - files.keys():
            (project.root / name).unlink()
        for deleted_name in {f.file_name for f in data_files} - {
            f.file_name for f in _list_data_files(project)
        }:
            safe_join(project.paths.batches, deleted_name).unlink(missing_ok=True)
    write_json(_get_synced_manifest_path(project), files)


def _read_remote_manifest(storage: Storage) -> dict[str, str]:
    with suppress(ValueError):
        files = json.loads(storage.read_bytes(_MANIFEST_KEY) or b"{}")
        if isinstance(files, dict) and all(
            name in _SYNCED_FILES or name.startswith(_SYNCED_DIRECTORIES) for name in files
        ):
            return files
    raise IntegrityError(f"{storage.url}/{_MANIFEST_KEY} was altered", code="altered_file")


def _list_local_files(project: Project) -> set[str]:
    paths = [project.root / name for name in _SYNCED_FILES]
    paths += [
        path
        for directory in _SYNCED_DIRECTORIES
        for path in (project.root / directory).rglob("[!.]*")
    ]
    return {path.relative_to(project.root).as_posix() for path in paths if path.is_file()}


def _list_data_files(project: Project) -> list[StoredFile]:
    return [
        file
        for partition in read_partition_index(project.paths.batches)
        for file in partition.stored_files
    ]


def _get_synced_manifest_path(project: Project) -> Path:
    return project.paths.state / "workspace.json"


def _read_synced_manifest(project: Project) -> dict[str, str]:
    """Return the manifest that this project directory last pulled or pushed."""
    return (
        read_json(_get_synced_manifest_path(project))
        if _get_synced_manifest_path(project).exists()
        else {}
    )
