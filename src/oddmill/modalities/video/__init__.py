"""The video modality, with one row per sampled frame."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from oddmill.inference.schema import FRAME_COLUMN, IMAGE_METADATA_COLUMNS
from oddmill.io.directories import SampleFile
from oddmill.modalities.files import FILE_CONFIG_DEFAULTS, FileModality
from oddmill.modalities.video.files import VIDEO_SUFFIXES, list_clips
from oddmill.modality import ModalityTraits

if TYPE_CHECKING:
    from oddmill.inference.feature_batch import FeatureBatch
    from oddmill.inference.scorer import Scorer
    from oddmill.modalities.files.adapter import FileAdapter
    from oddmill.modalities.presenter import Presenter
    from oddmill.training.candidates import CandidateSet
    from oddmill.training.synthetic_anomalies import SyntheticAnomalies
    from oddmill.training.trainer import Trainer


class VideoModality(FileModality):
    """Video files and frame directories. The factories import lazily, to keep startup fast."""

    name = "video"
    traits = ModalityTraits(
        row_noun="frames",
        file_noun="clip",
        file_suffixes=frozenset(VIDEO_SUFFIXES),
        position_columns=(FRAME_COLUMN,),
        metadata_columns=(*IMAGE_METADATA_COLUMNS, "seconds"),
        dependence=16,
        config_section="video",
        config_defaults={**FILE_CONFIG_DEFAULTS, "training": {"budget": 20, "max_rows": 12_000}},
        scoring_requirements=("av", "pillow", "tqdm"),
        min_rows=100,
        max_selection_rows=1_500,
        max_calibration_rows=6_000,
        max_screening_rows=5_000,
        synthetic_count=100,
        gate_synthetic_count=200,
    )
    encoders = {
        "next-frame": "oddmill.modalities.video.estimators.next_frame:NextFrame",
        "scout": "oddmill.modalities.video.estimators.sampling_policy:SamplingPolicy",
        "thumbnail": "oddmill.modalities.video.estimators.thumbnail:Thumbnail",
    }
    detectors = {
        "cell-memory": "oddmill.modalities.video.estimators.cell_memory:CellMemory",
        "scene-memory": "oddmill.modalities.video.estimators.scene_memory:SceneMemory",
        "surprise": "oddmill.modalities.video.estimators.prediction_error:FramePredictionError",
    }
    dependencies = (*FileModality.dependencies, "oddmill.modalities.image")
    # A clip may have one or two preview images beside it.
    detection_weight = 2
    identifying_setting = "frame_rate"

    def get_data_adapter(self) -> FileAdapter:
        from oddmill.modalities.video.adapter import VideoAdapter

        return VideoAdapter()

    def get_trainer_class(self) -> type[Trainer]:
        from oddmill.modalities.video.trainer import VideoTrainer

        return VideoTrainer

    def get_scorer_class(self) -> type[Scorer]:
        from oddmill.modalities.video.scorer import VideoScorer

        return VideoScorer

    def get_presenter(self) -> Presenter:
        from oddmill.modalities.video.presenter import VideoPresenter

        return VideoPresenter()

    def get_default_candidates(self, known_anomalies: int, has_backbone: bool) -> CandidateSet:
        from oddmill.modalities.video.candidates import CANDIDATES

        return CANDIDATES

    def make_synthetic_anomalies(
        self, source: FeatureBatch, count: int, seed: int, for_gate: bool = False
    ) -> SyntheticAnomalies:
        from oddmill.modalities.video.synthetic_anomalies import make_synthetic_anomalies

        return make_synthetic_anomalies(source, count, seed, for_gate)

    def list_files(self, path: Path, skip: Collection[Path] = ()) -> list[SampleFile]:
        return list_clips(path, skip)
