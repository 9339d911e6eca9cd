"""Training, which feeds the spectra to the ordinary detectors."""

from oddmill.training.batched_trainer import BatchedTrainer
from waveforms.data import compute_spectra


class WaveformTrainer(BatchedTrainer):
    batch_size = 256

    @property
    def input_builder(self):
        return compute_spectra
