"""Deletes the files that no active version or current batch refers to."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from oddmill.dataset.snapshot import Partition, read_partition_index, write_partition_index
from oddmill.project.factories import open_mlflow_store
from oddmill.project.paths import ADMITTED_FILE
from oddmill.registry.batches import (
    SEGMENT_SEPARATOR,
    find_blocking_decisions,
    read_admitted_data,
    read_latest_snapshot,
)
from oddmill.registry.data_versions import get_local_copy_paths, get_remote_key
from oddmill.registry.sync import push_state
from oddmill.registry.versions import VersionRegistry


@dataclass(frozen=True)
class GarbageItem:
    """A retired version or an unused partition, with its local `paths` and `storage_keys`."""

    description: str
    paths: list[Path]
    storage_keys: list[str]
    version: int | None = None
    partition: Partition | None = None

    @property
    def size_bytes(self) -> int:
        files = (file for path in self.paths for file in (path, *path.rglob("*")))
        return sum(file.stat().st_size for file in files if file.is_file())


def find_garbage(versions: VersionRegistry) -> list[GarbageItem]:
    """Return what can be deleted. The run lock must be held.

    Raises:
        IntegrityError: The ledger or the record of an active version is altered.
    """
    project = versions.project
    ledger = versions.ledger.all_segments
    ledger.verify_head()
    registered = {
        int(entry.body.subject): versions.get_version_from_entry(entry)
        for entry in ledger.find_entries("register")
    }
    retired = {
        int(entry.body.subject)
        for entry in ledger.find_entries("retire")
        if entry.body.kind == "retire"
    }
    garbage = []
    for version in (registered[number] for number in sorted(retired)):
        storage_keys = (
            sorted(project.storage.list_keys(version.registration.path)) if project.storage else []
        )
        if storage_keys or version.directory.exists():
            description = f"the files of retired version {version.number}"
            garbage.append(
                GarbageItem(description, [version.directory], storage_keys, version=version.number)
            )

    referenced = {
        part.sha256 for batch in read_latest_snapshot(project).batches for part in batch.parts
    }
    if (project.root / ADMITTED_FILE).exists():
        referenced |= {part.sha256 for part in read_admitted_data(project).partitions}
    for number in registered.keys() - retired:
        referenced |= {part.sha256 for part in registered[number].read_admitted_data().partitions}
    index = read_partition_index(project.paths.batches)
    if not project.settings.data_schema.traits.is_file_backed:
        # An excluded batch's partitions identify its rows when they are exported again.
        decisions = find_blocking_decisions(versions.ledger.for_segment(""))
        excluded = {
            n.partition(SEGMENT_SEPARATOR)[0]
            for n, d in decisions.items()
            if d.status == "excluded"
        }
        referenced |= {partition.sha256 for partition in index if partition.batch in excluded}
    retained_files = {pack for p in index if p.sha256 in referenced for pack in p.packs}
    for partition in (p for p in index if p.sha256 not in referenced):
        files = [file for file in partition.stored_files if file not in retained_files]
        retained_files.update(partition.packs)
        garbage.append(
            GarbageItem(
                f"{partition.rows:,} rows of batch {partition.batch}, no longer in the source",
                [path for file in files for path in get_local_copy_paths(project, file)],
                [get_remote_key(file) for file in files],
                partition=partition,
            )
        )
    return garbage


def delete_garbage(versions: VersionRegistry, garbage: list[GarbageItem]) -> None:
    """Delete `garbage`. References are removed first, so a crash leaves none dangling."""
    project = versions.project
    if partitions := [item.partition for item in garbage if item.partition]:
        write_partition_index(
            project.paths.batches,
            [p for p in read_partition_index(project.paths.batches) if p not in partitions],
        )
        push_state(project)
    name = project.settings.name
    mlflow_versions = open_mlflow_store(project).get_version_sources(name)
    for item in garbage:
        if item.version in mlflow_versions:
            open_mlflow_store(project).client.delete_model_version(name, str(item.version))
        if project.storage:
            project.storage.delete_keys(item.storage_keys)
        for path in item.paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
