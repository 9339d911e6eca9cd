"""The model artifacts that the evaluate stage writes and the register stage reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from oddmill.inference.scorer import Scorer
from oddmill.io.files import hash_bytes, read_json, write_json
from oddmill.project.context import Project
from oddmill.project.paths import SEGMENTS_DIRECTORY

if TYPE_CHECKING:
    from oddmill.training.report import Evaluation

SEGMENT_INDEX_FILE = f"{SEGMENTS_DIRECTORY}/sites.json"


@dataclass(frozen=True)
class TrainedModelArtifact:
    """A trained model that is not registered yet.

    Attributes:
        directory: Contains the scorer and its evaluation.
        data_digest: The digest of the training data.
        segment: The segment that it scores, or '' for the pooled model.
    """

    directory: Path
    data_digest: str
    segment: str = ""


def list_segment_artifacts(project: Project) -> list[TrainedModelArtifact]:
    """Return the artifact of each segment that has a trained model."""
    return [
        TrainedModelArtifact(get_segment_directory(project, segment), data_digest, segment)
        for segment, data_digest in read_json(project.root / SEGMENT_INDEX_FILE).items()
    ]


def save_model_artifact(directory: Path, scorer: Scorer, evaluation: Evaluation) -> None:
    """Write `scorer`, with a placeholder false alarm rate, and `evaluation` to `directory`."""
    # Registration sets the rate, so that changing it does not make training stale.
    scorer.with_false_alarm_rate(0.5).save(directory / "scorer")
    write_json(directory / "evaluation.json", evaluation.model_dump())


def get_segment_directory(project: Project, segment: str) -> Path:
    """Return the artifact directory of `segment`. It is named by a hash, so any value is safe."""
    return project.root / SEGMENTS_DIRECTORY / hash_bytes(segment.encode())[:16]
