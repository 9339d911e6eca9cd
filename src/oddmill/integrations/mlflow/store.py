"""The single interface to MLflow's records, embedded or shared."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oddmill.errors import StateError
from oddmill.settings.services import ServiceSettings

if TYPE_CHECKING:
    from mlflow import MlflowClient

# The columns in which MLflow stores absolute paths, by table.
PATH_COLUMNS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location"],
}
# The revisions of MLflow's schema on which the SQL in this module is tested.
TESTED_SCHEMA_REVISIONS = frozenset(["a8f7c2d654e9"])
_MAX_IDS_PER_QUERY = 100


class MlflowStore(ABC):
    """Reads and writes through MLflow's client. `artifact_root` is where runs store their files."""

    artifact_root: str

    @property
    @abstractmethod
    def client(self) -> MlflowClient:
        """The client. Its first use imports MLflow, which takes seconds."""

    @property
    @abstractmethod
    def address(self) -> str:
        """The tracking URI, without a password."""

    def has_moved(self) -> bool:
        """Return whether the stored paths are those of another project directory."""
        return False

    def get_aliases(self, name: str) -> dict[str, int]:
        """Return the version of each alias of the registered model `name`."""
        if not self.client.search_registered_models(f"name = '{name}'"):
            return {}
        aliases = self.client.get_registered_model(name).aliases
        return {alias: int(version) for alias, version in aliases.items()}

    def set_aliases(self, name: str, versions: Mapping[str, int | None]) -> None:
        """Point each alias to its version. None deletes the alias."""
        client = self.client
        for alias, version in versions.items():
            if version is None:
                client.delete_registered_model_alias(name, alias)
            else:
                client.set_registered_model_alias(name, alias, str(version))

    def find_active_runs(self, experiment_name: str, run_ids: Collection[str]) -> set[str]:
        """Return those of `run_ids` that exist and are not deleted."""
        experiment = self.client.get_experiment_by_name(experiment_name)
        valid_ids = sorted(run_id for run_id in run_ids if run_id.isalnum()) if experiment else []
        active: set[str] = set()
        for batch in batched(valid_ids, _MAX_IDS_PER_QUERY, strict=False):
            query = f"attributes.run_id IN ({', '.join(map(repr, batch))})"
            runs = _iterate_pages(self.client.search_runs, [experiment.experiment_id], query)
            active.update(run.info.run_id for run in runs)
        return active

    def get_version_sources(self, name: str) -> dict[int, str]:
        """Return the path from which MLflow loads each version, relative to the artifact root."""
        versions = _iterate_pages(self.client.search_model_versions, f"name = '{name}'")
        return {int(v.version): v.source.removeprefix(self.artifact_root) for v in versions}

    def create_version(self, name: str, path: str, run_id: str, tags: dict[str, str]) -> int:
        """Register the model at `path` below the artifact root, and return its version number."""
        if not self.client.search_registered_models(f"name = '{name}'"):
            self.client.create_registered_model(name)
        source = f"{self.artifact_root}/{path}"
        return int(self.client.create_model_version(name, source, run_id, tags).version)


class SharedMlflowStore(MlflowStore):
    """The server or database that `services.mlflow` names."""

    def __init__(self, services: ServiceSettings, storage_url: str) -> None:
        self._services = services
        self.artifact_root = f"{storage_url}/mlflow/artifacts"

    @cached_property
    def client(self) -> MlflowClient:
        from oddmill.integrations.mlflow.client import SharedMlflowClient

        return SharedMlflowClient(self._services, self.address)

    @property
    def address(self) -> str:
        from oddmill.integrations.postgres import PostgresDatabase

        server = self._services.get_server_url("mlflow")
        return server or str(PostgresDatabase(self._services.mlflow or "", "services.mlflow"))


class EmbeddedMlflowStore(MlflowStore):
    """The SQLite database in `directory`. `lock` guards its migrations.

    `status` and `verify` must not wait for MLflow's import, so it is read with SQL if its schema
    revision is a tested one.
    """

    def __init__(self, directory: Path, lock: Callable[[], AbstractContextManager[Any]]) -> None:
        self.file = directory / "mlflow.db"
        self.artifact_root = str(directory / "artifacts")
        self._lock = lock

    @cached_property
    def client(self) -> MlflowClient:
        from oddmill.integrations.mlflow import client

        if self.get_revision() != client.get_latest_revision():
            with self._lock():
                if self.get_revision() != client.get_latest_revision():
                    client.migrate_sqlite(self.file)
        self.relocate()
        return client.open_sqlite_client(self.file)

    @property
    def address(self) -> str:
        return f"sqlite:///{self.file}"

    def get_aliases(self, name: str) -> dict[str, int]:
        if not self._has_tested_schema():
            return super().get_aliases(name)
        query = "SELECT alias, version FROM registered_model_aliases WHERE name = ?"
        return {alias: int(version) for alias, version in self._select(query, name)}

    def find_active_runs(self, experiment_name: str, run_ids: Collection[str]) -> set[str]:
        if not self._has_tested_schema():
            return super().find_active_runs(experiment_name, run_ids)
        query = "SELECT run_uuid FROM runs WHERE lifecycle_stage = 'active'"
        return {run_id for (run_id,) in self._select(query)} & set(run_ids)

    def get_version_sources(self, name: str) -> dict[int, str]:
        if not self._has_tested_schema():
            return super().get_version_sources(name)
        query = (
            "SELECT version, coalesce(storage_location, source) FROM model_versions"
            " WHERE name = ? AND current_stage != 'Deleted_Internal'"
        )
        root = self.get_stored_root() or ""
        return {
            int(version): path.removeprefix(root) for version, path in self._select(query, name)
        }

    def get_revision(self) -> str | None:
        """Return the schema revision, or None if there is no database yet."""
        return next(
            (name for (name,) in self._select("SELECT version_num FROM alembic_version")), None
        )

    def has_moved(self) -> bool:
        return self.get_stored_root() not in (None, self.artifact_root)

    def relocate(self) -> None:
        """Rewrite the stored paths after the project has moved. MLflow has no call for that."""
        if not self.has_moved():
            return
        roots = {"old": self.get_stored_root(), "new": self.artifact_root}
        with self._connect() as database, database:
            for table, columns in PATH_COLUMNS.items():
                for column in columns:
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1)"
                        f" WHERE substr({column}, 1, length(:old)) = :old",
                        roots,
                    )

    def get_stored_root(self) -> str | None:
        """Return the artifact root that the database has recorded."""
        query = (
            "SELECT artifact_location FROM experiments JOIN experiment_tags USING (experiment_id)"
            " WHERE key = 'oddmill'"
        )
        return next((path for (path,) in self._select(query)), None)

    def _has_tested_schema(self) -> bool:
        revision = self.get_revision()
        return revision is None or revision in TESTED_SCHEMA_REVISIONS

    def _select(self, query: str, *parameters: str) -> list[tuple]:
        if not self.file.exists():
            return []
        with self._connect() as database:
            return database.execute(query, parameters).fetchall()

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.file, timeout=60)) as database:
                yield database
        except sqlite3.Error as error:
            raise StateError(
                f"{self.file} cannot be used: {error}", code="mlflow_unreadable"
            ) from error


def _iterate_pages(search: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*arguments, page_token=token)
        yield from page
        if not (token := page.token):
            return
