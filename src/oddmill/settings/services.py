"""The addresses of a team's shared services. If none is set, all services are embedded."""

import re
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from oddmill.base_model import FrozenModel
from oddmill.errors import SettingsError
from oddmill.io.urls import expand_env_vars, extract_secrets

_REQUIRED_WHEN_SHARED = ("ledger", "mlflow", "storage")
_ADDRESS_FORMATS = {
    "ledger": (r"postgres(ql)?(\+\w+)?://", "postgresql://USER@HOST/DATABASE"),
    "mlflow": (r"(postgres(ql)?(\+\w+)?|https?)://", "a PostgreSQL URL or a server's https://"),
    "prefect": (r"(postgres(ql)?(\+\w+)?|https?)://", "a PostgreSQL URL or a server's https://"),
    "storage": (r"s3://\w|/", "s3://BUCKET/PREFIX, or the absolute path of a shared directory"),
    "dask": (
        r"(tcp|tls)://|[1-9]\d{0,2}$",
        "a scheduler's tls:// or tcp://, or a number of workers",
    ),
}
_CREDENTIAL_VARIABLES = {
    "mlflow": "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN",
    "prefect": "PREFECT_API_AUTH_STRING or PREFECT_API_KEY",
    "storage": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
}


class ServiceSettings(FrozenModel):
    """The section `services`. Each value may be or contain a `${VARIABLE}`."""

    ledger: str | None = Field(
        default=None,
        description="The PostgreSQL URL of the ledger. Each unset service is embedded.",
    )
    mlflow: str | None = Field(
        default=None, description="The URL of an MLflow server or its PostgreSQL database."
    )
    storage: str | None = Field(
        default=None,
        description="`s3://BUCKET/PREFIX`, or the absolute path of a shared directory.",
    )
    prefect: str | None = Field(
        default=None, description="The URL of a Prefect server or its PostgreSQL database."
    )
    work_pool: str | None = Field(
        default=None, description="The Prefect work pool that executes runs."
    )
    dask: str | None = Field(
        default=None, description="A Dask scheduler's address, or a count of local workers."
    )

    @field_validator("ledger", "mlflow", "prefect", "storage")
    @classmethod
    def _reject_inline_secret(cls, address: str | None) -> str | None:
        # The settings are copied into every version, and from there into audit bundles.
        if address and "://" in address and extract_secrets(address, "the address")[1]:
            raise ValueError(
                "the address contains a password; replace it with ${VARIABLE}, and set that"
            )
        return address

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        missing = [name for name in _REQUIRED_WHEN_SHARED if not getattr(self, name)]
        if missing and (self.work_pool or len(missing) < len(_REQUIRED_WHEN_SHARED)):
            raise ValueError(
                "a shared project needs ledger, mlflow and storage, so that all machines share"
                f" its state; set {' and '.join(missing)}"
            )
        if self.work_pool and not self.prefect:
            raise ValueError("work_pool needs prefect to name a server")
        return self

    @property
    def is_shared(self) -> bool:
        """Whether the project's state is in shared services."""
        return bool(self.ledger)

    def resolve_address(self, name: str) -> str:
        """Return the address of the service `name`, with its variables expanded.

        The values are not escaped, so use `resolve_url` to connect to a database.

        Raises:
            SettingsError: A variable is not set, or the address is invalid or contains credentials.
        """
        address = expand_env_vars(getattr(self, name)).strip()
        pattern, expected = _ADDRESS_FORMATS[name]
        if not re.match(pattern, address):
            raise SettingsError(f"services.{name} must be {expected}", code="invalid_setting")
        if not address.startswith("postgres") and "@" in urlsplit(address).netloc:
            raise SettingsError(
                f"services.{name} must not contain credentials; {self.get_credentials_hint(name)}",
                code="invalid_setting",
            )
        return address.rstrip("/")

    def get_server_url(self, name: str) -> str | None:
        """Return the address of the service `name` (MLflow or Prefect) if it is an HTTP server."""
        address = self.resolve_address(name) if getattr(self, name) else ""
        return address if address.startswith("http") else None

    @staticmethod
    def get_credentials_hint(name: str) -> str:
        """Return a clause that names the credential variables of the service `name`."""
        return f"its credentials are read from {_CREDENTIAL_VARIABLES.get(name, 'the environment')}"
