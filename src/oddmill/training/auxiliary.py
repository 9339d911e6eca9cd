"""Models that are stored with a version but take no part in scoring."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from oddmill.encoders.training import LossHistory

# Relative to the directory of a version's record.
AUXILIARY_DIRECTORY = "scene"
# If their training fails, this is the only file that is stored.
FAILURE_FILE_NAME = "failure.json"


class AuxiliaryTraining(Protocol):
    """The training of a version's auxiliary models.

    Attributes:
        steps: Functions to call in order, by the name of the model that each trains.
        parameters: The settings to log with each step.
        files: After the last step, the content to store, by file name.
    """

    steps: dict[str, Callable[[], LossHistory]]
    parameters: dict[str, Any]
    files: dict[str, bytes]
