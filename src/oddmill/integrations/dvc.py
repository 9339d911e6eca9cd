"""Runs DVC in process, to find stale stages and to commit their outputs.

`dvc.repo.Repo` is not public API, so all use of it is here and `pyproject.toml` bounds the version.
"""

import logging
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oddmill.errors import StateError
from oddmill.io.files import write_bytes

if TYPE_CHECKING:
    from oddmill.dataset.snapshot import StoredFile
    from oddmill.integrations.storage import Storage

DVC_REMOTE_PREFIX = "dvc"

# Without git, DVC never touches the user's repository and the project can be copied anywhere.
_CONFIG = b"[core]\n    no_scm = true\n    analytics = false\n    check_update = false\n"


class DvcRepo:
    """The DVC repository at `root`. With `storage`, its remote is in that storage."""

    def __init__(self, root: Path, state_directory: Path, storage: Storage | None) -> None:
        self._root = root
        self._storage = storage
        self._lock_file = root / "dvc.lock"
        self._lock_backup = state_directory / "dvc.lock"

    def initialize(self) -> None:
        """Create `.dvc` if it is missing, and configure the remote."""
        directory = self._root / ".dvc"
        if not (directory / "config").exists():
            write_bytes(directory / ".gitignore", b"/config.local\n/tmp\n/cache\n")
            write_bytes(directory / "config", _CONFIG)
        if self._storage:
            from dvc.config import Config

            # For users who run `dvc pull`. It is local, since the URL may come from a variable.
            with Config(str(directory), validate=False).edit("local") as config:
                config["remote"]["oddmill"] = {"url": f"{self._storage.url}/{DVC_REMOTE_PREFIX}"}
                config["core"]["remote"] = "oddmill"

    def find_stale_stages(self, stages: list[str]) -> set[str]:
        """Return the `stages` whose inputs or outputs changed since their last commit."""
        with self._open_repo() as repo:
            changes = repo.status([f"dvc.yaml:{stage}" for stage in stages])
        return {
            name.rpartition(":")[2]
            for name, stage_changes in changes.items()
            if stage_changes != ["always changed"]
        }

    def commit_stage(self, stage: str) -> None:
        """Record the current inputs and outputs of `stage` in `dvc.lock` and in the cache."""
        # DVC rewrites its lock file in place, so a crash can truncate it.
        write_bytes(
            self._lock_backup, self._lock_file.read_bytes() if self._lock_file.exists() else b""
        )
        with self._open_repo() as repo:
            repo.commit(f"dvc.yaml:{stage}", force=True, relink=False)
        self._lock_backup.unlink()

    def push_outputs(self) -> None:
        """Upload the cached outputs to the remote, if there is one."""
        if self._storage:
            with self._storage.translate_errors(), self._open_repo() as repo:
                repo.push(remote="oddmill", run_cache=False)

    def restore_missing_outputs(self, path: Path, stage: str) -> None:
        """Check out the cached outputs of `stage` if its output `path` is missing."""
        if not path.exists() and self._lock_file.exists():
            with self._open_repo() as repo:
                repo.checkout([f"dvc.yaml:{stage}"], force=True, allow_missing=True)

    def recover_lock_files(self) -> None:
        """Remove or restore the lock files that a crash left partially written."""
        rwlock_file = self._root / ".dvc/tmp/rwlock"
        if rwlock_file.exists() and not rwlock_file.read_bytes().endswith(b"}"):
            rwlock_file.unlink()
        if self._lock_backup.exists():
            if self._lock_backup.stat().st_size:
                self._lock_backup.replace(self._lock_file)
            else:
                self._lock_file.unlink(missing_ok=True)
                self._lock_backup.unlink()

    @contextmanager
    def _open_repo(self) -> Iterator[Any]:
        from dvc.exceptions import DvcException
        from dvc.repo import Repo

        for name in ("dvc", "dvc_data", "dvc_objects"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        config = {"core": {"site_cache_dir": str(self._root / ".dvc/tmp/site")}}
        try:
            with chdir(self._root), Repo(str(self._root), config=config) as repo:
                yield repo
        except DvcException as error:
            raise StateError(f"DVC: {error}", code="dvc_failed") from error


def get_dvc_object_path(file: StoredFile) -> str:
    """Return the relative path of `file` in DVC's cache and remote."""
    return f"files/md5/{file.md5[:2]}/{file.md5[2:]}"
