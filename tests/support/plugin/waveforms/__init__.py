"""A modality outside oddmill: each `.wave` file is a line of numbers, scored by its spectrum."""

from dataclasses import replace

from oddmill.modalities.files import FILE_CONFIG_DEFAULTS, FileModality
from oddmill.modality import ModalityTraits
from oddmill.training.candidates import CandidateSet, EnsembleMember


class WaveformModality(FileModality):
    name = "waveforms"
    traits = ModalityTraits(
        row_noun="waveforms",
        file_noun="waveform",
        file_suffixes=frozenset([".wave"]),
        metadata_columns=("amplitude",),
        config_defaults=FILE_CONFIG_DEFAULTS,
    )

    def get_data_adapter(self):
        from waveforms.data import WaveformAdapter

        return WaveformAdapter()

    def get_trainer_class(self):
        from waveforms.training import WaveformTrainer

        return WaveformTrainer

    def get_scorer_class(self):
        from waveforms.data import WaveformScorer

        return WaveformScorer

    def get_presenter(self):
        from oddmill.modalities.files.presenter import FilePresenter

        return FilePresenter()

    def get_default_candidates(self, known_anomalies, has_backbone):
        return CandidateSet(((EnsembleMember("knn"), 1.0),), (), ())

    def make_synthetic_anomalies(self, source, count, seed, for_gate=False):
        import numpy as np

        from oddmill.training.synthetic_anomalies import SyntheticAnomalies

        indices = np.random.default_rng(seed).permutation(len(source))[:count]
        batch = source.take(indices)
        blobs = np.array([replace(blob, transform=np.sign) for blob in batch.source_refs])
        families = np.full(len(indices), "clipping")
        return SyntheticAnomalies(replace(batch, source_refs=blobs), families, indices)
