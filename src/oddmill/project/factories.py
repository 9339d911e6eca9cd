"""Builds the components that work on a project from its paths, settings and services."""

from functools import partial
from pathlib import Path

from oddmill.dataset.source import Source, is_database
from oddmill.errors import SettingsError
from oddmill.integrations.dvc import DvcRepo
from oddmill.integrations.mlflow.store import EmbeddedMlflowStore, MlflowStore, SharedMlflowStore
from oddmill.io.urls import extract_secrets
from oddmill.modalities.files.source import FileSource
from oddmill.project.context import Project


def open_source(project: Project) -> Source | FileSource:
    """Return the source of training data. It caches what it reads, so use it for one run only.

    Raises:
        SettingsError: `data.source` contains a password.
    """
    data = project.settings.data
    schema = project.settings.data_schema
    paths = project.paths
    if schema.traits.is_file_backed:
        path = (project.root / Path(data.source).expanduser()).resolve()
        return FileSource(path, schema, data.paths, paths.generated, paths.cache)
    if is_database(data.source) and extract_secrets(data.source)[1]:
        raise SettingsError(
            "data.source contains a password, which would be copied into every version; replace it"
            " with ${ODDMILL_DB_PASSWORD}, and set that variable",
            code="secret_in_settings",
        )
    return Source(
        data.source,
        project.root,
        schema.spelling,
        data.query,
        schema.columns,
        paths.generated,
        paths.cache,
    )


def open_dvc_repo(project: Project) -> DvcRepo:
    return DvcRepo(project.root, project.paths.state, project.storage)


def open_mlflow_store(project: Project) -> MlflowStore:
    """Return the shared MLflow store if one is configured, and otherwise the embedded one."""
    if project.services.is_shared and project.storage:
        return SharedMlflowStore(project.services, project.storage.url)
    return open_embedded_mlflow_store(project)


def open_embedded_mlflow_store(project: Project) -> EmbeddedMlflowStore:
    return EmbeddedMlflowStore(project.paths.mlflow, partial(project.acquire_lock, "mlflow"))
