"""Tables whose rows are independent of each other."""

from typing import TYPE_CHECKING

from oddmill.modality import DEFAULT_MODALITY, Modality, ModalityTraits

if TYPE_CHECKING:
    from oddmill.dataset.adapter import DataAdapter
    from oddmill.inference.feature_batch import FeatureBatch
    from oddmill.inference.scorer import Scorer
    from oddmill.modalities.presenter import Presenter
    from oddmill.training.candidates import CandidateSet
    from oddmill.training.synthetic_anomalies import SyntheticAnomalies
    from oddmill.training.trainer import Trainer


class TabularModality(Modality):
    """Its methods import lazily, so that scoring and the CLI do not load torch or pandas."""

    name = DEFAULT_MODALITY
    traits = ModalityTraits()

    def get_data_adapter(self) -> DataAdapter:
        from oddmill.modalities.tabular.adapter import TabularAdapter

        return TabularAdapter()

    def get_trainer_class(self) -> type[Trainer]:
        from oddmill.modalities.tabular.trainer import TabularTrainer

        return TabularTrainer

    def get_scorer_class(self) -> type[Scorer]:
        from oddmill.modalities.tabular.scorer import TabularScorer

        return TabularScorer

    def get_presenter(self) -> Presenter:
        from oddmill.modalities.tabular.presenter import TabularPresenter

        return TabularPresenter()

    def get_default_candidates(self, known_anomalies: int, has_backbone: bool) -> CandidateSet:
        from oddmill.modalities.tabular.candidates import get_default_candidates

        return get_default_candidates(known_anomalies)

    def make_synthetic_anomalies(
        self, source: FeatureBatch, count: int, seed: int, for_gate: bool = False
    ) -> SyntheticAnomalies:
        from oddmill.modalities.tabular.synthetic_anomalies import make_synthetic_anomalies

        return make_synthetic_anomalies(source, count, seed, for_gate)
