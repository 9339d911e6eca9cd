"""The base class of scorers, which compute a score, a p-value and an alarm flag for raw rows."""

import os
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from oddmill.errors import DataError, SettingsError
from oddmill.inference.attribution import FeatureAttribution
from oddmill.inference.feature_batch import FeatureBatch, parse_frame
from oddmill.inference.manifest import Manifest, read_model, write_model
from oddmill.inference.onnx_session import OnnxSession
from oddmill.io.columns import format_names
from oddmill.io.files import hash_bytes
from oddmill.modality import get_modality

if TYPE_CHECKING:
    import pandas as pd

    from oddmill.training.report import Evaluation

LABEL_FREE_SCORE = "label_free_score"


class Scorer(ABC):
    """A calibrated anomaly detector, as `oddmill.fit` and `oddmill.load` return it.

    Attributes:
        manifest: The schema, the feature transformer, the calibration and the graphs' digests.
        version: Its version number in a project, or None if it is not from one.
        false_alarm_rate: The expected share of normal rows that are flagged. It exceeds the
            requested rate if there are too few calibration rows for that.
        evaluation: The results of model selection. Only a scorer that `oddmill.fit` returned has
            them.
    """

    evaluation: Evaluation | None = None

    def __init__(
        self, manifest: Manifest, graphs: dict[str, bytes], version: int | None = None
    ) -> None:
        self.manifest = manifest
        self.version = version
        self._graphs = graphs
        self._score_session = OnnxSession(graphs["score"])
        self.false_alarm_rate = manifest.calibration.get_achievable_rate(manifest.false_alarm_rate)

    @staticmethod
    def from_manifest(
        manifest: Manifest, graphs: dict[str, bytes], version: int | None = None
    ) -> Scorer:
        """Return a scorer of the ONNX `graphs`, of the class that the manifest's modality has."""
        scorer_class = get_modality(manifest.table.modality).get_scorer_class()
        return scorer_class(manifest, graphs, version)

    @staticmethod
    def from_directory(
        directory: Path, digest: str | None = None, version: int | None = None
    ) -> Scorer:
        """Load the scorer in `directory`. See `read_model` for `digest` and the errors."""
        return Scorer.from_manifest(*read_model(directory, digest), version)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the manifest and the ONNX graphs into a directory that `oddmill.load` can read.

        Args:
            path: A directory that is new or empty, or contains a scorer to replace.

        Raises:
            StateError: `path` is a file, or contains other files.
        """
        write_model(Path(path), self.manifest, self._graphs)

    @cached_property
    def digest(self) -> str:
        """The manifest's SHA-256, which covers the graphs."""
        return hash_bytes(self.manifest.to_json_bytes())

    def with_false_alarm_rate(self, rate: float) -> Self:
        """Return the same detector with another threshold, without retraining.

        Args:
            rate: The share of normal rows to flag, above 0 and at most 0.5.

        Returns:
            A new scorer, which has no `version` and no `evaluation`.

        Raises:
            SettingsError: `rate` is out of range.
        """
        if not 0 < rate <= 0.5:
            raise SettingsError(
                f"false_alarm_rate must be above 0 and at most 0.5, got {rate}",
                code="invalid_setting",
            )
        return type(self)(self.manifest.model_copy(update={"false_alarm_rate": rate}), self._graphs)

    def score(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Score rows.

        Args:
            frame: The rows. Feature columns are matched by name, and other columns are ignored. The
                scorers of images and video also take paths.

        Returns:
            The columns `score` (higher is more anomalous), `p_value` and `is_anomaly`, with the
            index of `frame`.

        Raises:
            DataError: A feature column is missing, or a value cannot be parsed.
        """
        from oddmill.inference.result_frames import make_results_frame

        scores = self.score_batch(self.parse_inputs(frame))
        return make_results_frame(scores, *self.apply_threshold(scores), frame.index)

    def explain(self, frame: pd.DataFrame, top: int = 3) -> pd.DataFrame:
        """Attribute each row's score to its columns.

        Args:
            frame: The rows, as for `score`.
            top: The maximum number of attributions per row.

        Returns:
            One row per attribution, with the index label of the row that it explains, the largest
            contribution first. `column` is the feature, `seen` its value, `expected` its typical
            value given the other columns, and `contribution` the decrease of the score if
            `expected` replaces `seen`.

        Raises:
            DataError: A feature column is missing, or a value cannot be parsed.
        """
        from oddmill.inference.result_frames import make_attributions_frame

        return make_attributions_frame(
            self.explain_batch(self.parse_inputs(frame), top), frame.index
        )

    def score_request(self, frame: pd.DataFrame) -> pd.DataFrame:
        """As `score`, for an untrusted `frame`, whose text is never treated as a path."""
        return self.score(frame)

    @property
    def threshold(self) -> float:
        """The score above which a row is flagged as an anomaly."""
        return self.manifest.calibration.compute_threshold(self.false_alarm_rate)

    @abstractmethod
    def parse_inputs(self, inputs: Any, /) -> FeatureBatch:
        """Parse what a user passes to `score`.

        Raises:
            DataError: A row cannot be read.
        """

    def conform_to_schema(self, values: FeatureBatch) -> FeatureBatch:
        """Convert `values`, which were parsed for another version, to this scorer's schema.

        Raises:
            DataError: The modality differs, or a feature is missing or has another type.
        """
        schema = self.manifest.table
        actual_types = values.schema.features
        if schema.modality != values.schema.modality:
            raise DataError(
                f"version {self.version} is for another modality: {schema.modality}",
                code="modality_mismatch",
            )
        if mismatched := [
            name
            for name, column_type in schema.features.items()
            if actual_types.get(name) != column_type
        ]:
            raise DataError(
                f"version {self.version} needs columns that are missing or have another type:"
                f" {format_names(mismatched)}",
                code="schema_mismatch",
            )
        return (
            values
            if values.schema.feature_names == schema.feature_names
            else parse_frame(values.to_frame(), schema)
        )

    @abstractmethod
    def score_batch(self, values: FeatureBatch) -> np.ndarray:
        """Return the score of each row, of shape (n,)."""

    @property
    def has_label_free_scores(self) -> bool:
        """Whether the graph also outputs the score of the members that use no labels."""
        return LABEL_FREE_SCORE in self._score_session.output_names

    def compute_label_free_scores(self, values: FeatureBatch) -> np.ndarray:
        """Return the scores of the members that use no labels. See `has_label_free_scores`."""
        matrix = self.manifest.features.transform(values)
        return self._score_session(matrix, output=LABEL_FREE_SCORE).astype(float)

    def compute_outputs(self, values: FeatureBatch) -> dict[str, np.ndarray]:
        """Return `score` and any further outputs of this modality, each with one value per row."""
        return {"score": self.score_batch(values)}

    def apply_threshold(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the p-value of each of `scores`, and whether it is flagged as an anomaly."""
        p_values = self.manifest.calibration.compute_p_values(scores)
        return p_values, p_values <= self.false_alarm_rate

    def explain_batch(self, values: FeatureBatch, top: int = 3) -> list[FeatureAttribution]:
        """Return up to `top` attributions per row, by row and then by contribution."""
        return []

    @abstractmethod
    def compute_embeddings(self, values: FeatureBatch) -> np.ndarray:
        """Return embeddings of shape (n, p), in which similar rows are near each other."""

    @abstractmethod
    def make_example_batch(self) -> FeatureBatch:
        """Return one valid row, with which the server warms the scorer up."""

    def __reduce__(self) -> tuple[type, tuple[Manifest, dict[str, bytes], int | None]]:
        return type(self), (self.manifest, self._graphs, self.version)

    def __repr__(self) -> str:
        version = "" if self.version is None else f"version {self.version}: "
        schema = self.manifest.table
        input_description = (
            schema.modality
            if schema.traits.is_file_backed
            else f"{len(schema.model_input_schema.features)} columns"
        )
        return (
            f"<Scorer {version}{self.manifest.candidate} on {input_description}, "
            f"{self.false_alarm_rate:.2%} false alarms>"
        )
