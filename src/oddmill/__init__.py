"""Anomaly detection in production: `fit` a scorer to a table, or `load` a stored one."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# These libraries read these variables once, on import, and oddmill imports all of them later.
os.environ.update(
    DO_NOT_TRACK="1",
    DVC_NO_ANALYTICS="1",
    GX_ANALYTICS_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    ORT_DISABLE_TELEMETRY="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)

if TYPE_CHECKING:
    from oddmill.api import fit, load
    from oddmill.errors import (
        BackboneUnavailableError,
        DataError,
        DiskFullError,
        IntegrityError,
        OddmillError,
        ServiceError,
        SettingsError,
        SourceError,
        StaleStateError,
        StateError,
        TrainingError,
    )
    from oddmill.inference.manifest import BackboneMetadata
    from oddmill.inference.router import ScorerRouter
    from oddmill.inference.scorer import Scorer
    from oddmill.training.report import (
        CandidateResult,
        Evaluation,
        Leaderboard,
        RecurringPattern,
        UnseenTypeResult,
        UserTestResult,
    )

__all__ = [
    "BackboneMetadata",
    "BackboneUnavailableError",
    "CandidateResult",
    "DataError",
    "DiskFullError",
    "Evaluation",
    "IntegrityError",
    "Leaderboard",
    "OddmillError",
    "RecurringPattern",
    "Scorer",
    "ScorerRouter",
    "ServiceError",
    "SettingsError",
    "SourceError",
    "StaleStateError",
    "StateError",
    "TrainingError",
    "UnseenTypeResult",
    "UserTestResult",
    "fit",
    "load",
]
__version__ = "0.1.0"

# Imported on first access, so that importing oddmill loads no third-party library.
_MODULE_BY_EXPORT = {
    "fit": "oddmill.api",
    "load": "oddmill.api",
    "BackboneUnavailableError": "oddmill.errors",
    "DataError": "oddmill.errors",
    "DiskFullError": "oddmill.errors",
    "IntegrityError": "oddmill.errors",
    "OddmillError": "oddmill.errors",
    "ServiceError": "oddmill.errors",
    "SettingsError": "oddmill.errors",
    "SourceError": "oddmill.errors",
    "StaleStateError": "oddmill.errors",
    "StateError": "oddmill.errors",
    "TrainingError": "oddmill.errors",
    "BackboneMetadata": "oddmill.inference.manifest",
    "ScorerRouter": "oddmill.inference.router",
    "Scorer": "oddmill.inference.scorer",
    "CandidateResult": "oddmill.training.report",
    "Evaluation": "oddmill.training.report",
    "Leaderboard": "oddmill.training.report",
    "RecurringPattern": "oddmill.training.report",
    "UnseenTypeResult": "oddmill.training.report",
    "UserTestResult": "oddmill.training.report",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_EXPORT:
        return getattr(importlib.import_module(_MODULE_BY_EXPORT[name]), name)
    raise AttributeError(f"module 'oddmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
