"""Time series: rows that are scored against the preceding rows of their series."""

from typing import TYPE_CHECKING

from oddmill.modality import ORDERED_MODALITY, Modality, ModalityTraits

if TYPE_CHECKING:
    from oddmill.dataset.adapter import DataAdapter
    from oddmill.inference.feature_batch import FeatureBatch
    from oddmill.inference.scorer import Scorer
    from oddmill.modalities.presenter import Presenter
    from oddmill.training.candidates import CandidateSet
    from oddmill.training.synthetic_anomalies import SyntheticAnomalies
    from oddmill.training.trainer import Trainer


class TimeSeriesModality(Modality):
    """Tabular rows that are ordered by `data.time` within each `data.series`."""

    name = ORDERED_MODALITY
    traits = ModalityTraits(is_ordered=True, dependence=16, min_rows=64, min_holdout_rows=6_000)
    encoders = {
        "window": "oddmill.modalities.timeseries.estimators.window_features:WindowFeatures",
    }
    detectors = {
        "next-step": "oddmill.modalities.timeseries.estimators.next_step:NextStepDetector",
    }
    dependencies = ("oddmill.modalities.tabular",)

    def get_data_adapter(self) -> DataAdapter:
        from oddmill.modalities.timeseries.adapter import TimeSeriesAdapter

        return TimeSeriesAdapter()

    def get_trainer_class(self) -> type[Trainer]:
        from oddmill.modalities.timeseries.trainer import TimeSeriesTrainer

        return TimeSeriesTrainer

    def get_scorer_class(self) -> type[Scorer]:
        from oddmill.modalities.timeseries.scorer import TimeSeriesScorer

        return TimeSeriesScorer

    def get_presenter(self) -> Presenter:
        from oddmill.modalities.timeseries.presenter import TimeSeriesPresenter

        return TimeSeriesPresenter()

    def get_default_candidates(self, known_anomalies: int, has_backbone: bool) -> CandidateSet:
        from oddmill.modalities.timeseries.candidates import get_default_candidates

        return get_default_candidates(known_anomalies)

    def make_synthetic_anomalies(
        self, source: FeatureBatch, count: int, seed: int, for_gate: bool = False
    ) -> SyntheticAnomalies:
        from oddmill.modalities.timeseries.synthetic_anomalies import make_synthetic_anomalies

        return make_synthetic_anomalies(source, count, seed, for_gate)
