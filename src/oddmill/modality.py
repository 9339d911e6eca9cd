"""The plug-in interface for a kind of data, and the registry of its implementations."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from oddmill.errors import SettingsError

if TYPE_CHECKING:
    from oddmill.dataset.adapter import DataAdapter
    from oddmill.inference.feature_batch import FeatureBatch
    from oddmill.inference.scorer import Scorer
    from oddmill.modalities.presenter import Presenter
    from oddmill.settings import Settings
    from oddmill.training.backbone import PretrainedBackbone
    from oddmill.training.candidates import CandidateSet
    from oddmill.training.synthetic_anomalies import SyntheticAnomalies
    from oddmill.training.trainer import Trainer

ENTRY_POINT_GROUP = "oddmill.modalities"
# The modalities of a source of columns, without and with `data.ordered`.
DEFAULT_MODALITY = "table"
ORDERED_MODALITY = "sequence"

# Not entry points, since a scan of those takes longer than scoring a small file.
_BUILT_IN_MODALITIES = {
    DEFAULT_MODALITY: "oddmill.modalities.tabular:TabularModality",
    ORDERED_MODALITY: "oddmill.modalities.timeseries:TimeSeriesModality",
    "video": "oddmill.modalities.video:VideoModality",
    "images": "oddmill.modalities.image:ImageModality",
}


@dataclass(frozen=True)
class ModalityTraits:
    """The constants that shared code needs to know about a modality.

    Attributes:
        row_noun: The plural name of its rows, for messages.
        file_noun: The name of one file, and the request field that holds it. Empty for columns.
        file_suffixes: The lower-case extensions of its files.
        position_columns: The number columns that locate a row within its file.
        metadata_columns: Columns that the contract may check although they are not features.
        is_ordered: Whether a row's score depends on the preceding rows of its series.
        dependence: About how many adjacent rows carry the information of one independent row.
        config_section: The section of `oddmill.yaml` that only this modality uses.
        config_defaults: Default settings by section, which override the general defaults.
        scoring_requirements: The distributions that its scorer needs beyond the common ones.
        reuses_selection_model: Whether a model that was selected on `training.max_rows` rows is
            final, to avoid a second training.
        min_rows: The minimum rows to train on.
        min_holdout_rows: With fewer rows, training cross-validates and holds none out.
        max_selection_rows: The maximum rows on which candidates are compared.
        max_calibration_rows: The maximum rows that set the threshold.
        max_gate_rows: The maximum rows of one batch that the gate scores.
        max_screening_rows: The maximum rows of a new batch that the champion scores, if any.
        synthetic_count: Synthetic anomalies per family in model selection.
        gate_synthetic_count: Synthetic anomalies per family in the gate.
    """

    row_noun: str = "rows"
    file_noun: str = ""
    file_suffixes: frozenset[str] = frozenset()
    position_columns: tuple[str, ...] = ()
    metadata_columns: tuple[str, ...] = ()
    is_ordered: bool = False
    dependence: int = 1
    config_section: str | None = None
    config_defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    scoring_requirements: tuple[str, ...] = ()
    reuses_selection_model: bool = False
    min_rows: int = 20
    min_holdout_rows: int = 3_000
    max_selection_rows: int = 2_000
    max_calibration_rows: int = 20_000
    max_gate_rows: int = 3_000
    max_screening_rows: int | None = None
    synthetic_count: int = 200
    gate_synthetic_count: int = 500

    @property
    def is_file_backed(self) -> bool:
        """Whether a row is a file, or a part of one."""
        return bool(self.file_noun)

    @property
    def has_independent_rows(self) -> bool:
        """Whether a row's score depends only on its columns."""
        return not (self.file_noun or self.is_ordered)


class Modality(ABC):
    """One kind of data. Register a subclass in the entry-point group `oddmill.modalities`.

    Every command loads this class, so its module must import no training library. Import each
    component in the method that returns it.

    Attributes:
        name: The entry point's name, which is stored in settings and manifests.
        traits: Its constants.
        encoders: Its encoders, each as `module:Class` by its name in `training.candidates`.
        detectors: Its detectors, in the same form.
        dependencies: The packages of other modalities that it uses. A change to those, or to its
            top-level module or package, makes the next run retrain.
    """

    name: ClassVar[str]
    traits: ClassVar[ModalityTraits]
    encoders: ClassVar[Mapping[str, str]] = {}
    detectors: ClassVar[Mapping[str, str]] = {}
    dependencies: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def get_data_adapter(self) -> DataAdapter:
        """Return the component that ingests and validates this data."""

    @abstractmethod
    def get_trainer_class(self) -> type[Trainer]:
        """Return the class that fits and exports candidates."""

    @abstractmethod
    def get_scorer_class(self) -> type[Scorer]:
        """Return the class that scores with a stored model."""

    @abstractmethod
    def get_presenter(self) -> Presenter:
        """Return the component that decodes requests and renders predictions."""

    @abstractmethod
    def get_default_candidates(self, known_anomalies: int, has_backbone: bool) -> CandidateSet:
        """Return the candidates that compete, given the number of labelled anomalies."""

    @abstractmethod
    def make_synthetic_anomalies(
        self, source: FeatureBatch, count: int, seed: int, for_gate: bool = False
    ) -> SyntheticAnomalies:
        """Derive about `count` anomalies per family from the normal rows in `source`.

        With `for_gate`, one more family may be added that model selection never sees.
        """

    def find_backbone(self, settings: Settings, base: Path) -> PretrainedBackbone | None:
        """Return the pretrained model, if this modality uses one. Paths are relative to `base`.

        Raises:
            BackboneUnavailableError: Training must do without it.
        """
        return None

    @property
    def is_built_in(self) -> bool:
        """Whether it is part of oddmill, as opposed to a plug-in."""
        return self.name in _BUILT_IN_MODALITIES

    @property
    def source_packages(self) -> list[str]:
        """The packages whose code trains its models, beside the shared ones."""
        module = type(self).__module__
        return [module if self.is_built_in else module.partition(".")[0], *self.dependencies]


@cache
def get_modality(name: str) -> Modality:
    """Return the modality that is registered as `name`.

    Raises:
        SettingsError: No installed package provides it.
    """
    reference = _BUILT_IN_MODALITIES.get(name) or _find_plugins().get(name)
    if reference is None:
        raise SettingsError(
            f"unknown modality {name!r}; install the package that provides it, or set data.holds"
            f" to one of {', '.join(m.name for m in list_modalities() if m.traits.is_file_backed)}",
            code="unknown_modality",
        )
    return pkgutil.resolve_name(reference)()


def list_modalities() -> list[Modality]:
    """Return every installed modality, the built-in ones first."""
    return [get_modality(name) for name in _BUILT_IN_MODALITIES | _find_plugins()]


def _find_plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
