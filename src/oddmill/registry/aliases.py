"""Synchronizes MLflow's aliases with the ledger."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from oddmill.errors import ServiceError
from oddmill.io.files import hash_bytes
from oddmill.project.factories import open_mlflow_store
from oddmill.registry.sync import push_ledger_head
from oddmill.registry.versions import VersionRegistry


@contextmanager
def sync_aliases(versions: VersionRegistry) -> Iterator[None]:
    """Update MLflow's aliases after a block that changes the ledger.

    A marker file survives a crash between the two, and distinguishes it from a manual change.
    """
    project = versions.project
    with project.acquire_lock("aliases"):
        marker = project.paths.state / "aliases.pending"
        was_pending = marker.exists()
        marker.touch()
        try:
            yield
        except Exception:
            with suppress(ServiceError):
                if not was_pending and not _compare_aliases(versions):
                    marker.unlink()
            raise
        try:
            _update_aliases(versions)
        except ServiceError as error:
            raise ServiceError(
                f"{error}\nThe ledger was updated, and servers follow it. The next run updates"
                " MLflow's aliases.",
                code=error.code,
            ) from None
        marker.unlink()
        # A rollback must work while the storage is down, and each run writes the head again.
        with suppress(ServiceError):
            push_ledger_head(project)


def get_alias_name(role: str, segment: str) -> str:
    """Return `role`, or for a `segment` a name such as `champion-oslo`.

    MLflow allows few characters, so a sanitized segment name gets a digest suffix.
    """
    sanitized = re.sub(r"[^A-Za-z0-9_-]+", "_", segment)[:100]
    suffix = (
        sanitized if sanitized == segment else f"{sanitized}-{hash_bytes(segment.encode())[:8]}"
    )
    return f"{role}-{suffix}" if segment else role


def is_alias_sync_pending(versions: VersionRegistry) -> bool:
    return (versions.project.paths.state / "aliases.pending").exists()


def find_alias_mismatches(versions: VersionRegistry) -> list[str]:
    """Return a message for each alias that differs from the ledger, unless a sync is pending."""
    return [] if is_alias_sync_pending(versions) else _compare_aliases(versions)


def _update_aliases(versions: VersionRegistry) -> None:
    name, expected = _get_expected_aliases(versions)
    if not name:
        return
    store = open_mlflow_store(versions.project)
    aliases = store.get_aliases(name)
    changed = {role: number for role, number in expected.items() if aliases.get(role) != number}
    if changed or store.has_moved():
        mlflow_versions = store.get_version_sources(name)
        store.set_aliases(
            name, {r: n if n in mlflow_versions else None for r, n in changed.items()}
        )


def _get_expected_aliases(versions: VersionRegistry) -> tuple[str | None, dict[str, int | None]]:
    """Return the registered model's name, and the version for each of its aliases."""
    states = versions.ledger.get_states()
    latest = states[""].latest
    name = versions.get_version(latest).registration.name if latest else None
    return name, {
        get_alias_name(role, segment): getattr(state, role)
        for segment, state in states.items()
        for role in ("champion", "challenger")
    }


def _compare_aliases(versions: VersionRegistry) -> list[str]:
    """Describe each alias that differs from the ledger, which alone decides what is served."""
    name, expected = _get_expected_aliases(versions)
    aliases = open_mlflow_store(versions.project).get_aliases(name) if name else {}
    return [
        f"MLflow's alias {role!r} points to {_format_version(aliases.get(role))}, but the ledger"
        f" says {_format_version(number)}; the next `oddmill run` moves it back"
        for role, number in expected.items()
        if aliases.get(role) != number
    ]


def _format_version(number: int | None) -> str:
    return "no version" if number is None else f"version {number}"
