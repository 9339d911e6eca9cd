"""Still images, one per row."""

from pathlib import Path
from typing import TYPE_CHECKING

from oddmill.inference.schema import IMAGE_METADATA_COLUMNS
from oddmill.modalities.files import FILE_CONFIG_DEFAULTS, FileModality
from oddmill.modalities.image.files import IMAGE_SUFFIXES
from oddmill.modality import ModalityTraits

if TYPE_CHECKING:
    from oddmill.inference.feature_batch import FeatureBatch
    from oddmill.inference.scorer import Scorer
    from oddmill.modalities.files.adapter import FileAdapter
    from oddmill.modalities.presenter import Presenter
    from oddmill.settings import Settings
    from oddmill.training.backbone import PretrainedBackbone
    from oddmill.training.candidates import CandidateSet
    from oddmill.training.synthetic_anomalies import SyntheticAnomalies
    from oddmill.training.trainer import Trainer

_ESTIMATORS = "oddmill.modalities.image.estimators"


class ImageModality(FileModality):
    """Image files, scored by patch detectors on a pretrained backbone or on small CNNs."""

    name = "images"
    traits = ModalityTraits(
        row_noun="images",
        file_noun="image",
        file_suffixes=IMAGE_SUFFIXES,
        metadata_columns=(*IMAGE_METADATA_COLUMNS, "mode"),
        config_section="images",
        config_defaults={
            **FILE_CONFIG_DEFAULTS,
            "training": {"max_rows": 2_000},
            "per": {"min_rows": 150},
        },
        scoring_requirements=("pillow", "tqdm"),
        reuses_selection_model=True,
        min_holdout_rows=700,
        max_selection_rows=200,
        max_calibration_rows=1_000,
        max_gate_rows=300,
        max_screening_rows=150,
        synthetic_count=25,
        gate_synthetic_count=20,
    )
    encoders = {
        "autoencoder": f"{_ESTIMATORS}.autoencoder:ImageAutoencoder",
        "backbone": f"{_ESTIMATORS}.frozen:DeepBackboneEncoder",
        "backbone-shallow": f"{_ESTIMATORS}.frozen:ShallowBackboneEncoder",
        "infonce": f"{_ESTIMATORS}.infonce:ImageInfoNCE",
        "occl": f"{_ESTIMATORS}.occl:ImageOCCL",
        "pixels": f"{_ESTIMATORS}.frozen:PixelEncoder",
        "rotation": f"{_ESTIMATORS}.rotation:RotationEncoder",
    }
    detectors = {
        "patch-mahalanobis": f"{_ESTIMATORS}.patch_mahalanobis:PatchMahalanobis",
        "patch-memory": f"{_ESTIMATORS}.patch_memory:PatchMemory",
    }
    min_files_among_tables = traits.min_rows

    def get_data_adapter(self) -> FileAdapter:
        from oddmill.modalities.image.adapter import ImageAdapter

        return ImageAdapter()

    def get_trainer_class(self) -> type[Trainer]:
        from oddmill.modalities.image.trainer import ImageTrainer

        return ImageTrainer

    def get_scorer_class(self) -> type[Scorer]:
        from oddmill.modalities.image.scorer import ImageScorer

        return ImageScorer

    def get_presenter(self) -> Presenter:
        from oddmill.modalities.image.presenter import ImagePresenter

        return ImagePresenter()

    def get_default_candidates(self, known_anomalies: int, has_backbone: bool) -> CandidateSet:
        from oddmill.modalities.image.candidates import get_default_candidates

        return get_default_candidates(known_anomalies, has_backbone)

    def make_synthetic_anomalies(
        self, source: FeatureBatch, count: int, seed: int, for_gate: bool = False
    ) -> SyntheticAnomalies:
        from oddmill.modalities.image.synthetic_anomalies import make_synthetic_anomalies

        return make_synthetic_anomalies(source, count, seed, for_gate)

    def find_backbone(self, settings: Settings, base: Path) -> PretrainedBackbone:
        from oddmill.modalities.image.backbone import find_backbone
        from oddmill.training.backbone import PretrainedBackbone

        files = find_backbone(settings, base)

        def export_onnx() -> bytes:
            from oddmill.modalities.image.backbone_export import export_backbone

            return export_backbone(files, settings.images.size)

        return PretrainedBackbone(files.metadata, export_onnx)
