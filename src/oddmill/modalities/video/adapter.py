"""Ingestion and validation of video."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from oddmill.dataset.adapter import TimePositions
from oddmill.inference.blob import Blob
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import FRAME_COLUMN, SHA256_COLUMN, Schema
from oddmill.inference.windows import SlidingWindows
from oddmill.io.directories import SampleFile
from oddmill.modalities.files.adapter import FileAdapter
from oddmill.modalities.image.metadata import build_size_expectations
from oddmill.modalities.video.decoding.clip import Clip, open_clip_blob
from oddmill.modalities.video.decoding.frame_samples import load_frame_sample, read_frame_records
from oddmill.validation.contract import EXPECT_MEDIAN_RANGE, Expectation, make_expectation

# In sampled frames. This exceeds the span of a window at any frame rate.
_MAX_ADJACENT_DISTANCE = 4


class VideoAdapter(FileAdapter):
    per_row_columns = (FRAME_COLUMN, "seconds", "brightness", "contrast")
    # Decoding is slow, and the inferred contract does not depend on the content of the clips.
    max_inspected_files = 0
    decoder_modules = ("oddmill.modalities.video.decoding", "oddmill.modalities.image.decoding")
    data_comments = {"frame_rate": "for clips that are directories of images"}
    config_comments = {
        "adaptive": "true scores faster, with full resolution only in uncertain regions",
        "scenes": "true also trains `video track`, `what-if` and `what-was` (about a minute)",
    }

    def inspect_file(self, blob: Blob, schema: Schema) -> dict[str, Any]:
        sample = load_frame_sample(blob)
        return compute_frame_metadata(blob, sample["frame"], sample["seconds"], sample["window"])

    def inspect_rows(
        self, blobs: list[Blob], positions: np.ndarray, schema: Schema
    ) -> list[dict[str, Any]]:
        frame_numbers = positions[:, 0].astype(int)
        metadata: dict[int, dict[str, Any]] = {}
        for rows in (
            pd.Series(frame_numbers).groupby([blob.digest for blob in blobs]).indices.values()
        ):
            records = read_frame_records(blobs[rows[0]], frame_numbers[rows])
            clip_metadata = compute_frame_metadata(
                blobs[rows[0]], frame_numbers[rows], records["seconds"], records["window"]
            )
            for index, row in enumerate(rows):
                metadata[row] = clip_metadata | {
                    name: [clip_metadata[name][index]] for name in self.per_row_columns
                }
        return [metadata[row] for row in range(len(blobs))]

    def open_file(
        self, file: SampleFile, schema: Schema, digest: str = "", cache: Path | None = None
    ) -> Blob:
        return open_clip_blob(file, schema.spelling.frame_rate, digest, cache)

    def build_expectations(self, rows: pd.DataFrame, schema: Schema) -> list[Expectation]:
        """Add a contrast check, which detects a covered camera.

        Brightness is not checked, because it varies tenfold between day and night.
        """
        contrast = make_expectation(EXPECT_MEDIAN_RANGE, 20, column="contrast", min_value=0.5)
        return [*build_size_expectations(), contrast]

    def select_time_columns(
        self, rows: pd.DataFrame, schema: Schema, table_index: int
    ) -> pd.DataFrame:
        return rows.reindex(columns=["seconds", SHA256_COLUMN])

    def locate_rows(
        self, time_columns: pd.DataFrame, schema: Schema, block_duration: float | None
    ) -> TimePositions:
        times = time_columns["seconds"]
        clips = time_columns[SHA256_COLUMN]
        total_seconds = np.nan_to_num(times.groupby(clips).max().sum())
        return TimePositions(times, clips, np.clip(total_seconds / 30, 2, 60))

    def find_adjacent_rows(self, values: FeatureBatch, indices: np.ndarray) -> np.ndarray:
        clips = pd.factorize(values.non_numeric_columns[SHA256_COLUMN])[0]
        return SlidingWindows(values.numeric_values[:, 0], clips, 2.0**31).get_neighbor_mask(
            indices, _MAX_ADJACENT_DISTANCE
        )


def compute_frame_metadata(
    blob: Blob, frame_numbers: np.ndarray, seconds: np.ndarray, windows: np.ndarray
) -> dict[str, Any]:
    """Return the size of the clip, and a per-frame list for each other metadata column."""

    (width, height) = Clip(blob).size
    newest_frames = windows[:, -1, ::2, ::2]
    return {
        "width": width,
        "height": height,
        FRAME_COLUMN: frame_numbers.tolist(),
        "seconds": seconds.round(3).tolist(),
        "brightness": newest_frames.mean((1, 2)).round(1).tolist(),
        "contrast": newest_frames.std((1, 2)).round(1).tolist(),
    }
