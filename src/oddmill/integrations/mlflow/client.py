"""Creates MLflow clients and databases. Importing this module imports MLflow."""

import logging
import os
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic.util import CommandError

from oddmill.errors import ServiceError, StateError
from oddmill.integrations.postgres import PostgresDatabase
from oddmill.io.files import atomic_write
from oddmill.settings.services import ServiceSettings

os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
# By default, each call to a server that is down would wait for four minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Metric as Metric
from mlflow.entities import Param as Param
from mlflow.entities import RunTag as RunTag
from mlflow.store.db.utils import _get_latest_schema_revision, _initialize_tables

logging.getLogger("alembic").setLevel(logging.ERROR)

save_pyfunc_model = mlflow.pyfunc.save_model
get_latest_revision = cache(_get_latest_schema_revision)


def open_sqlite_client(file: Path) -> MlflowClient:
    return _get_client(_make_sqlite_uri(file))


def migrate_sqlite(file: Path) -> None:
    """Create or upgrade the database `file`, on a copy: MLflow cannot resume a migration."""
    with atomic_write(file) as temporary_path:
        if file.exists():
            shutil.copyfile(file, temporary_path)
        engine = sa.create_engine(_make_sqlite_uri(temporary_path))
        sa.event.listen(
            engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF")
        )
        try:
            _initialize_tables(engine)
        except CommandError as error:
            raise StateError(
                f"{file} needs a newer MLflow: {error}", code="unsupported_format"
            ) from None
        engine.dispose()


def prepare_database_uri(database: PostgresDatabase) -> str:
    """Create MLflow's tables in `database` if it has none, and return its URI with the password.

    Raises:
        StateError: The database has another schema revision than the installed MLflow.
    """
    # MLflow would retry an unreachable database for 100 seconds.
    with database.connect() as connection:
        if not sa.inspect(connection).has_table("alembic_version"):
            _initialize_tables(sa.create_engine(database.url, poolclass=sa.NullPool))
        revision = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    # MLflow would migrate it implicitly, and lock out every client with an older version.
    if revision != get_latest_revision():
        raise StateError(
            f"{database.setting_name} ({database}) does not have the schema of MLflow"
            f" {mlflow.__version__}; install your team's version, or run `mlflow db upgrade` on it",
            code="mlflow_schema_mismatch",
        )
    return database.url.render_as_string(hide_password=False)


class SharedMlflowClient:
    """Wraps `MlflowClient`, and converts each error into a `ServiceError`."""

    def __init__(self, services: ServiceSettings, address: str) -> None:
        self._services = services
        self._address = address
        uri = services.get_server_url("mlflow") or prepare_database_uri(
            PostgresDatabase(services.mlflow or "", "services.mlflow")
        )
        self._client = self._translate_errors(_get_client)(uri)

    def __getattr__(self, name: str) -> Any:
        return self._translate_errors(getattr(self._client, name))

    def _translate_errors(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            try:
                return function(*arguments, **options)
            except Exception as error:
                reason = (str(error).strip() or type(error).__name__).splitlines()[0]
                if any(f"error code {status}" in reason for status in (401, 403)):
                    reason = f"access denied; {self._services.get_credentials_hint('mlflow')}"
                raise ServiceError(
                    f"services.mlflow ({self._address}) cannot be used: {reason}",
                    code="service_unavailable",
                ) from None

        return wrapper


def _make_sqlite_uri(file: Path) -> str:
    return sa.URL.create("sqlite", database=str(file)).render_as_string()


@cache
def _get_client(uri: str) -> MlflowClient:
    return MlflowClient(uri, uri)
