"""The locations of files in a project directory."""

from pathlib import Path

from oddmill.errors import IntegrityError

SETTINGS_FILE = "oddmill.yaml"
CONTRACT_FILE = "contract.json"
BATCHES_DIRECTORY = "data/batches"
SNAPSHOT_FILE = "data/snapshot.json"
STATE_DIRECTORY = ".oddmill"
WORK_DIRECTORY = f"{STATE_DIRECTORY}/work"
GENERATED_PATHS = (
    BATCHES_DIRECTORY,
    SNAPSHOT_FILE,
    STATE_DIRECTORY,
    "ledger",
    "mlflow",
    "predictions",
    "reports",
)
ADMITTED_FILE = f"{WORK_DIRECTORY}/admitted.json"
BATCH_CHECKS_FILE = f"{STATE_DIRECTORY}/batches.json"

PARAMS_FILE = f"{WORK_DIRECTORY}/params.json"
VALIDATION_FILE = f"{WORK_DIRECTORY}/validation.json"
ENCODERS_DIRECTORY = f"{WORK_DIRECTORY}/encoders"
SCENE_DIRECTORY = f"{ENCODERS_DIRECTORY}/scene"
TRIALS_DIRECTORY = f"{WORK_DIRECTORY}/trials"
SELECTED_MODEL_DIRECTORY = f"{WORK_DIRECTORY}/winner"
SEGMENTS_DIRECTORY = f"{WORK_DIRECTORY}/sites"
REGISTERED_FILE = f"{WORK_DIRECTORY}/registered.json"


class ProjectPaths:
    """The absolute paths below the project directory `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.settings_file = self.root / SETTINGS_FILE
        self.contract_file = self.root / CONTRACT_FILE
        self.batches = self.root / BATCHES_DIRECTORY
        self.snapshot_file = self.root / SNAPSHOT_FILE
        self.state = self.root / STATE_DIRECTORY
        self.cache = self.state / "cache"
        self.ledger = self.root / "ledger"
        self.ledger_file = self.ledger / "ledger.db"
        self.mlflow = self.root / "mlflow"
        self.predictions = self.root / "predictions"
        self.reports = self.root / "reports"

    @property
    def generated(self) -> list[Path]:
        """The paths that oddmill writes, and must never read as source data."""
        return [self.root / path for path in (*GENERATED_PATHS, CONTRACT_FILE)]


def safe_join(directory: Path, name: str) -> Path:
    """Return `directory / name` for an untrusted `name`, such as one from a shared service.

    Raises:
        IntegrityError: `name` is absolute or contains `..`.
    """
    if name.startswith("/") or ".." in name.split("/"):
        raise IntegrityError(
            f"the shared project refers to {name!r}, which is outside {directory}",
            code="unsafe_path",
        )
    return directory / name
