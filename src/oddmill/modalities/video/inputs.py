"""Conversion between feature batches of frames and the input windows of the graphs."""

from collections.abc import Iterator

import numpy as np

from oddmill.inference.blob import Blob
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import SHA256_COLUMN, Schema
from oddmill.modalities.video.decoding.frame_samples import read_frame_records
from oddmill.modalities.video.decoding.windows import WINDOW_SHAPE


def load_frame_windows(values: FeatureBatch, name: str = "x") -> np.ndarray:
    """Return the uint8 windows (n, 4, 40, 64) of the frames in `values`.

    `values.source_refs` holds the clip of each frame or, for synthetic anomalies, the windows.
    `name` is required by `InputBuilder`, and is unused.
    """
    if values.source_refs.dtype != object:
        return values.source_refs
    windows = np.empty((len(values), *WINDOW_SHAPE), np.uint8)
    for blob, rows in group_rows_by_clip(values):
        frame_numbers = values.numeric_values[rows, 0].astype(int)
        windows[rows] = read_frame_records(blob, frame_numbers)["window"]
    return windows


def group_rows_by_clip(values: FeatureBatch) -> Iterator[tuple[Blob, list[int]]]:
    """Yield each distinct clip of `values` with the indices of its rows."""
    rows_by_digest: dict[str, list[int]] = {}
    for row, digest in enumerate(values.non_numeric_columns[SHA256_COLUMN].tolist()):
        rows_by_digest.setdefault(digest, []).append(row)
    return ((values.source_refs[rows[0]], rows) for rows in rows_by_digest.values())


def build_frame_batch(blob: Blob, frame_numbers: np.ndarray, schema: Schema) -> FeatureBatch:
    """Return a batch with one row for each of the `frame_numbers` of the clip `blob`."""
    digests, source_refs = (
        np.full(len(frame_numbers), value, object) for value in (blob.digest, blob)
    )
    return FeatureBatch(
        schema, frame_numbers[:, None].astype(float), {SHA256_COLUMN: digests}, {}, source_refs
    )
