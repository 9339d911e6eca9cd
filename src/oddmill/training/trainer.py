"""The base class of trainers, which fit and export candidates on one set of training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from oddmill.errors import DataError, SettingsError, TrainingError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.settings import Settings
from oddmill.training.auxiliary import AuxiliaryTraining
from oddmill.training.candidates import Candidate, EnsembleMember
from oddmill.training.ensemble import MemberPipeline, apply_min_quantile
from oddmill.training.methods import MethodFamily, make_method
from oddmill.training.report import RecurringPattern
from oddmill.training.splits import Sample


def make_configured_method(
    settings: Settings, family: MethodFamily, name: str, **parameters: Any
) -> Any:
    """Return the unfitted method `name`, with `parameters` overriding `training.methods`."""
    all_parameters = settings.training.methods.get(name, {}) | parameters
    return make_method(family, name, settings.seed, all_parameters, settings.modality.name)


def check_not_constant(x: np.ndarray) -> None:
    """Raise `DataError` if all rows of `x` are equal."""
    if (x == x[0]).all():
        raise DataError(
            "every feature column is constant; training needs at least one that varies",
            code="constant_data",
        )


class Trainer(ABC):
    """Fits candidates to `sample`, each encoder and member only once.

    Each modality has a subclass. A member is a pipeline from one named model input, through an
    optional encoder, to a detector. The detector's `input_type` selects embeddings, patches, or the
    input itself.

    Attributes:
        default_encoder: The encoder of the members that name none.
        shares_encoders: Whether the other folds and the final model reuse the first fold's
            encoders. Nothing else is learned from rows outside `sample`.
        precomputes_inputs: Whether `precompute_inputs` is slow enough to be a separate task.
        backbone_graph: The ONNX graph of the modality's pretrained model, if there is one.
        encoders: The fitted encoders, by name.
        detectors: The fitted detectors, by member.
    """

    default_encoder: ClassVar[str | None] = None
    shares_encoders: ClassVar[bool] = False
    precomputes_inputs: ClassVar[bool] = False

    def __init__(
        self, sample: Sample, settings: Settings, backbone_graph: bytes | None = None
    ) -> None:
        self.sample = sample
        self.settings = settings
        self.backbone_graph = backbone_graph
        self.encoders: dict[str, Any] = {}
        self.detectors: dict[EnsembleMember, Any] = {}
        self._pipelines: dict[EnsembleMember, MemberPipeline] = {}

    @cached_property
    def contamination_mask(self) -> np.ndarray:
        """A mask of the rows that are excluded from training as likely anomalies."""
        return np.zeros(len(self.sample), bool)

    @property
    def input_encoder_names(self) -> tuple[str, ...]:
        """The encoders that control how the input is read, which are fitted before all others."""
        return ()

    def describe_patterns(self) -> list[RecurringPattern]:
        """Return the groups of outlying rows that are learned as normal."""
        return []

    def compute_anomaly_votes(self, batch: FeatureBatch) -> np.ndarray | None:
        """Return each row's similarity to the labelled anomalies, from 0 to 1, if available."""
        return None

    @classmethod
    def create_auxiliary_training(
        cls, sample: Sample, settings: Settings
    ) -> AuxiliaryTraining | None:
        """Return the training of any models that are stored beside the scorer."""
        return None

    def check_training_rows(self) -> None:  # noqa: B027 (optional hook)
        """Raise `DataError` if no model can be fitted to `sample`."""

    def precompute_inputs(  # noqa: B027 (optional hook)
        self, batches: list[FeatureBatch], candidates: list[Candidate]
    ) -> None:
        """Cache the model inputs that `candidates` will need for `batches`."""

    @abstractmethod
    def build_inputs(self, batch: FeatureBatch) -> Any:
        """Convert `batch` to the argument of any candidate's scoring function."""

    @abstractmethod
    def make_scoring_function(self, candidate: Candidate) -> Callable[[Any], np.ndarray]:
        """Fit `candidate`, and return a function from the result of `build_inputs` to scores."""

    @abstractmethod
    def export_candidate(self, candidate: Candidate) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Fit `candidate`. Return the manifest's preprocessing fields, and ONNX graphs by name."""

    def calibrate_fields(
        self, fields: dict[str, Any], calibration_batches: list[tuple[Any, FeatureBatch]]
    ) -> dict[str, Any]:
        """Return the `fields` from `export_candidate`, calibrated on normal rows.

        `calibration_batches` pairs each batch with a trainer that was not fitted to it.
        """
        return fields

    def get_fitted_encoder(self, name: str) -> Any:
        """Return the encoder `name`, and fit it on first use."""
        if name not in self.encoders:
            encoder = make_configured_method(self.settings, "encoders", name)
            if encoder.input_name == "patches" and self.backbone_graph is None:
                raise TrainingError(
                    f"the encoder {name!r} requires the pretrained backbone",
                    code="backbone_unavailable",
                )
            if encoder.is_trainable:
                self._fit_estimator(
                    encoder, self._build_input_pipeline(encoder), ~self.contamination_mask
                )
            self.encoders[name] = encoder
        return self.encoders[name]

    def get_member_pipeline(self, member: EnsembleMember) -> MemberPipeline:
        """Return the pipeline of `member`, and fit it on first use."""
        if member not in self._pipelines:
            self._pipelines[member] = self.fit_member(member)
        return self._pipelines[member]

    def fit_member(self, member: EnsembleMember) -> MemberPipeline:
        """Fit the detector of `member`, and return its pipeline from model input to score.

        Raises:
            SettingsError: The detector does not accept the member's encoder.
        """
        detector = self.detectors[member] = self.create_detector(member)
        input_type = detector.input_type
        required_encoder = detector.requires_encoder
        if input_type == "input" and member.encoder not in (None, required_encoder):
            allowed = f"only the encoder {required_encoder}" if required_encoder else "no encoder"
            raise SettingsError(
                f"training.candidates: {member.detector} takes {allowed}", code="invalid_setting"
            )
        pipeline = (
            MemberPipeline("x")
            if input_type == "input"
            else self.build_encoder_pipeline(member.encoder, input_type)
        )
        fit_parameters = (
            {"encoder": self.get_fitted_encoder(required_encoder)} if required_encoder else {}
        )
        self._fit_estimator(
            detector,
            pipeline,
            ~(self.contamination_mask & member.excludes_contamination),
            **fit_parameters,
        )
        return pipeline.with_module(
            apply_min_quantile(detector.get_scoring_module(), member, detector)
        )

    def build_encoder_pipeline(
        self, name: str | None, input_type: str = "embeddings"
    ) -> MemberPipeline:
        """Return the pipeline from model input to the embeddings or patches of encoder `name`."""
        name = name or self.default_encoder
        if name is None:
            return MemberPipeline("x")
        encoder = self.get_fitted_encoder(name)
        return self._build_input_pipeline(encoder).with_module(
            encoder.patches_ if input_type == "patches" else encoder.module_
        )

    def _build_input_pipeline(self, encoder: Any) -> MemberPipeline:
        """Return the pipeline that feeds `encoder`. A tabular one follows `default_encoder`."""
        return (
            MemberPipeline(encoder.input_name)
            if encoder.input_name
            else self.build_encoder_pipeline(None)
        )

    @abstractmethod
    def _fit_estimator(
        self, estimator: Any, pipeline: MemberPipeline, mask: np.ndarray, **fit_parameters: Any
    ) -> None:
        """Fit `estimator` to the output of `pipeline` for the rows in `mask`."""

    def estimate_costs(self, candidate: Candidate, width: int = 32) -> dict[object, float]:
        """Return the estimated seconds for each encoder name and member, on `width` columns."""
        row_count = len(self.sample)
        settings = self.settings
        costs: dict[object, float] = {
            name: make_configured_method(settings, "encoders", name).estimate_cost(row_count, width)
            for name in candidate.encoder_names
        }
        for member, _ in candidate.members:
            costs[member] = self.create_detector(member).estimate_cost(
                row_count, 32 if member.encoder else width
            )
        return costs

    def create_detector(self, member: EnsembleMember) -> Any:
        """Return the unfitted detector of `member`."""
        return make_configured_method(
            self.settings, "detectors", member.detector, **dict(member.parameters)
        )
