"""The errors that a user can correct. Each message names the file, column or setting."""

from typing import ClassVar


class OddmillError(Exception):
    """The base class. The command line prints it without a traceback, with exit status 1.

    Attributes:
        code: Identifies the cause for programs. Unlike the message, it is stable.
    """

    default_code: ClassVar[str] = "error"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.default_code


class SettingsError(OddmillError, ValueError):
    """A setting is unknown, missing or out of range."""

    default_code = "invalid_setting"


class DataError(OddmillError, ValueError):
    """The data cannot be read, or violates the contract."""

    default_code = "invalid_data"


class SourceError(DataError):
    """The source is unreachable, possibly temporarily."""

    default_code = "source_unavailable"


class StaleStateError(DataError):
    """The state of a stream comes from another version of the model."""

    default_code = "stale_stream_state"


class TrainingError(OddmillError):
    """A method could not be trained, or was disqualified."""

    default_code = "training_failed"


class BackboneUnavailableError(TrainingError):
    """The pretrained model is disabled, or cannot be downloaded."""

    default_code = "backbone_unavailable"


class StateError(OddmillError):
    """The state of the project does not allow the request."""

    default_code = "invalid_state"


class ServiceError(StateError):
    """A shared service is unusable, possibly temporarily."""

    default_code = "service_unavailable"


class IntegrityError(OddmillError):
    """Stored content no longer matches its digest or signature."""

    default_code = "integrity_violation"


class DiskFullError(OddmillError):
    """A write failed for lack of disk space."""

    default_code = "disk_full"

    def __init__(self, message: str = "the disk is full; free some space and try again") -> None:
        super().__init__(message)


def get_safe_message(error: Exception) -> str:
    """Return text that may be stored or sent. Other libraries' messages may contain secrets."""
    return str(error) if isinstance(error, OddmillError) else type(error).__name__
