"""A project's paths, settings and service connections.

Imports inside methods keep YAML, SQLAlchemy, fsspec, filelock and Arrow off the paths that do not
use them.
"""

import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from oddmill.errors import StateError
from oddmill.integrations.dvc import DVC_REMOTE_PREFIX, get_dvc_object_path
from oddmill.project.paths import SETTINGS_FILE, ProjectPaths, safe_join

if TYPE_CHECKING:
    from oddmill.dataset.snapshot import StoredFile
    from oddmill.dataset.store import PartitionStore
    from oddmill.integrations.locks import ProjectLocks
    from oddmill.integrations.postgres import PostgresDatabase
    from oddmill.integrations.storage import Storage
    from oddmill.settings import Settings
    from oddmill.settings.services import ServiceSettings


class Project:
    """A project's paths and settings, and its connections to the services that those name.

    Components that do work, such as the source, DVC and MLflow, come from `project.factories`.
    """

    def __init__(self, root: Path) -> None:
        self.paths = ProjectPaths(root)
        self.root = self.paths.root

    @classmethod
    def open(cls, root: Path) -> Project:
        """Return the project at `root`. Raises `StateError` if it has no settings file."""
        project = cls(root)
        if not project.paths.settings_file.is_file():
            raise StateError(
                f"{project.root} has no {SETTINGS_FILE}; create a project with `oddmill init`, "
                "or select one with `oddmill -C DIR`",
                code="no_project",
            )
        return project

    @cached_property
    def settings(self) -> Settings:
        from oddmill.settings import read_settings

        return read_settings(self.paths.settings_file)

    @cached_property
    def services(self) -> ServiceSettings:
        """The `services` section.

        The settings are parsed only if it exists, so that an invalid setting cannot block a
        rollback.
        """
        from oddmill.settings.services import ServiceSettings

        text = self.paths.settings_file.read_bytes() if self.paths.settings_file.is_file() else b""
        has_services = re.search(rb"(?m)^[^#\n]*services\W*:", text.replace(b"\0", b""))
        return self.settings.services if has_services else ServiceSettings()

    @cached_property
    def database(self) -> PostgresDatabase | None:
        """The database of a shared ledger, or None."""
        if not self.services.ledger:
            return None
        from oddmill.integrations.postgres import PostgresDatabase

        self.services.resolve_address("ledger")
        return PostgresDatabase(self.services.ledger, "services.ledger")

    @cached_property
    def storage(self) -> Storage | None:
        if not self.services.storage:
            return None
        from oddmill.integrations.storage import Storage

        return Storage(f"{self.services.resolve_address('storage')}/{self.settings.name}")

    @cached_property
    def locks(self) -> ProjectLocks:
        from oddmill.integrations.locks import ProjectLocks

        return ProjectLocks(
            self.paths.state, self.database, self.settings.name if self.database else ""
        )

    def without_services(self) -> Project:
        """Return this project with its embedded ledger and MLflow, ignoring `services`."""
        from oddmill.settings.services import ServiceSettings

        project = Project(self.root)
        project.services = ServiceSettings()
        return project

    @cached_property
    def partition_store(self) -> PartitionStore:
        from oddmill.dataset.store import PartitionStore

        return PartitionStore(self.paths.batches, self.paths.cache, self.fetch_data_file)

    def fetch_data_file(self, file: StoredFile) -> None:
        """Download `file` from DVC's remote, if there is one."""
        if self.storage:
            self.storage.download_file(
                f"{DVC_REMOTE_PREFIX}/{get_dvc_object_path(file)}",
                safe_join(self.paths.batches, file.file_name),
                file.sha256,
            )

    @property
    def is_disk_full(self) -> bool:
        """Some libraries report a full disk only as an internal error."""
        return shutil.disk_usage(self.root).free < 2 << 20

    def acquire_lock(
        self, name: str = "run", notify: Callable[[str], None] | None = None
    ) -> AbstractContextManager[bool]:
        """See `ProjectLocks.acquire`."""
        return self.locks.acquire(name, notify)
