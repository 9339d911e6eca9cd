"""Decoding and scoring, which need no training library."""

import numpy as np

from oddmill.errors import DataError
from oddmill.modalities.files.adapter import FileAdapter
from oddmill.modalities.files.scorer import FileScorer

SAMPLE_COUNT = 32


def read_samples(blob):
    with blob.open_stream() as file:
        try:
            samples = np.array(file.read().split(), float).reshape(SAMPLE_COUNT)
        except ValueError:
            raise DataError(f"expected {SAMPLE_COUNT} numbers", code="invalid_waveform") from None
    return blob.transform(samples) if blob.transform else samples


def compute_spectra(batch, input_name="x"):
    samples = np.reshape([read_samples(blob) for blob in batch.source_refs], (-1, SAMPLE_COUNT))
    return np.abs(np.fft.rfft(samples)).astype(np.float32)


class WaveformAdapter(FileAdapter):
    def inspect_file(self, blob, schema):
        return {"amplitude": float(read_samples(blob).std())}


class WaveformScorer(FileScorer):
    def score_batch(self, values):
        return self._score_session(compute_spectra(values)).astype(float)

    def compute_embeddings(self, values):
        return compute_spectra(values)

    def make_example_batch(self):
        return self.parse_inputs(b"0 " * SAMPLE_COUNT)
