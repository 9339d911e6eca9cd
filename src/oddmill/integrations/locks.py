"""Project locks: local file locks and, with a shared ledger, PostgreSQL advisory locks.

Both kinds are released when the holding process exits.
"""

import fcntl
import getpass
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

if TYPE_CHECKING:
    from oddmill.integrations.postgres import AdvisoryLock, PostgresDatabase

_held_advisory_locks: dict[tuple[int, Path], AdvisoryLock] = {}


class ProjectLocks:
    """Named reentrant locks, with files in `directory` and advisory locks in `database`."""

    def __init__(
        self, directory: Path, database: PostgresDatabase | None, project_name: str
    ) -> None:
        self._directory = directory
        self._database = database
        self._project_name = project_name

    @contextmanager
    def acquire(self, name: str, notify: Callable[[str], None] | None = None) -> Iterator[bool]:
        """Block until the lock `name` is held, and yield whether this is the outermost block.

        If the lock is contended, `notify` receives a message that names its holder.
        """

        def report_wait(holder_name: str | None) -> None:
            if notify:
                notify(
                    f"Waiting for {holder_name or 'another process'}, which holds this project's"
                    " lock."
                )

        lock = self._get_file_lock(name)
        holder_file = self._directory / f"{name}.holder"
        with ExitStack() as stack:
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                report_wait(holder_file.read_text() if holder_file.exists() else None)
                stack.enter_context(lock.acquire())
            is_outermost = lock.lock_counter == 1
            if notify:
                since = f"{datetime.now():%H:%M:%S}"
                holder_file.write_text(
                    f"process {os.getpid()} of {getpass.getuser()} (since {since})"
                )
            if is_outermost and (advisory_lock := self._create_advisory_lock(name)):
                stack.enter_context(advisory_lock.acquire(report_wait))
                key = (threading.get_ident(), holder_file)
                _held_advisory_locks[key] = advisory_lock
                stack.callback(_held_advisory_locks.pop, key)
            yield is_outermost

    @contextmanager
    def try_acquire_local(self, name: str) -> Iterator[bool]:
        """Try to take only the file lock `name`, and yield whether that succeeded.

        It fails if any thread holds the lock, including the calling one.
        """
        with ExitStack() as stack:
            try:
                lock = stack.enter_context(self._get_file_lock(name).acquire(blocking=False))
            except Timeout:
                lock = None
            yield lock is not None and lock.lock_counter == 1

    def check_still_held(self) -> None:
        """Raise `StateError` if this thread has lost one of its advisory locks."""
        for (thread_id, _), lock in _held_advisory_locks.copy().items():
            if thread_id == threading.get_ident():
                lock.check_still_held()

    def is_held(self, name: str) -> bool:
        """Return whether any process holds the lock `name`, without writing to disk."""
        if advisory_lock := self._create_advisory_lock(name):
            return advisory_lock.get_holder() is not None
        try:
            with (self._directory / f"{name}.lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def _get_file_lock(self, name: str) -> FileLock:
        self._directory.mkdir(exist_ok=True)
        return FileLock(self._directory / f"{name}.lock", is_singleton=True)

    def _create_advisory_lock(self, name: str) -> AdvisoryLock | None:
        if self._database is None:
            return None
        from oddmill.integrations.postgres import AdvisoryLock

        return AdvisoryLock(self._database, f"oddmill {self._project_name} {name}")
