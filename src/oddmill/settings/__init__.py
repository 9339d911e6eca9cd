"""The validated settings of a project, from `oddmill.yaml`."""

from oddmill.settings.model import (
    COLUMN_ROLES,
    DataSettings,
    GateSettings,
    ImageSettings,
    MonitorSettings,
    Settings,
    ValidationSettings,
)
from oddmill.settings.reading import read_settings, validate_parse_options, validate_settings

__all__ = [
    "COLUMN_ROLES",
    "DataSettings",
    "GateSettings",
    "ImageSettings",
    "MonitorSettings",
    "Settings",
    "ValidationSettings",
    "read_settings",
    "validate_parse_options",
    "validate_settings",
]
