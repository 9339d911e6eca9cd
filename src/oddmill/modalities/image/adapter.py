"""Ingestion and validation of images."""

import math
from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from oddmill.dataset.row_matcher import RowMatcher
from oddmill.dataset.rows import SPLIT_KEY, THUMBNAIL_SIGNATURE
from oddmill.dataset.staging import StagingArea
from oddmill.errors import DataError
from oddmill.inference.blob import Blob
from oddmill.inference.schema import Schema
from oddmill.io.directories import SampleFile
from oddmill.modalities.files.adapter import FileAdapter
from oddmill.modalities.image.decoding import decode_image, is_mask
from oddmill.modalities.image.metadata import build_size_expectations, compute_image_metadata
from oddmill.validation.contract import Expectation

_MAX_INFERENCE_FILES = 40


class ImageAdapter(FileAdapter):
    """Excludes masks, and assigns near-duplicate images to the same split."""

    text_columns = ("mode", THUMBNAIL_SIGNATURE)
    decoder_modules = ("oddmill.modalities.image.decoding", "oddmill.modalities.image.metadata")
    config_comments = {
        "backbone": "a pretrained model on the Hugging Face Hub, a model directory, or `none`",
        "revision": "if empty, the locally cached revision, or else the latest",
        "size": "each image is resized, without cropping, to this width and height in pixels",
        "channels": "greyscale and colour images both count as 3",
        "range": "[black, white] for images of more than 8 bits; if empty, their full range",
    }

    def inspect_file(self, blob: Blob, schema: Schema) -> dict[str, Any]:
        return compute_image_metadata(blob, schema)

    def is_sample(self, file: SampleFile) -> bool:
        return not is_mask(file)

    def infer_config(self, files: list[SampleFile]) -> dict[str, Any]:
        """Infer `channels`, and `range` if high-bit-depth images do not suit the default range."""
        channel_counts: Counter[int] = Counter()
        extrema: list[list[Any]] = []
        stride = math.ceil(len(files) / _MAX_INFERENCE_FILES) or 1
        for file in files[::stride]:
            with suppress(DataError, OSError), file.path.open("rb") as stream:
                image = decode_image(stream, 64)
                channel_counts[image.channels] += 1
                if image.is_high_bit_depth:
                    full_scale = 65_535 if image.bands[0].mode == "I" else 1
                    values = np.nan_to_num(np.array(image.bands), posinf=0, neginf=0)
                    extrema.append([values.min(), values.max(), full_scale])
        config: dict[str, Any] = {}
        if channel_counts:
            config["channels"] = channel_counts.most_common(1)[0][0]
        if 2 * len(extrema) > channel_counts.total():
            low = np.min(extrema, 0)[0]
            high, full_scale = np.max(extrema, 0)[1:]
            margin = (high - low) / 4
            if margin and (low < 0 or high > full_scale or high - low < full_scale / 2):
                config["range"] = [float(f"{bound:.6g}") for bound in (low - margin, high + margin)]
        return config

    def get_layout_hints(self, files: list[SampleFile]) -> list[str]:
        if len({file.path.parent for file in files if not file.label}) <= 2:
            return []
        return [
            "If these directories contain the frames of clips, run init again with --frame-rate."
        ]

    def build_expectations(self, rows: pd.DataFrame, schema: Schema) -> list[Expectation]:
        return build_size_expectations() + super().build_expectations(rows, schema)

    def merge_split_keys(
        self, staged: StagingArea, matcher: RowMatcher, is_new: np.ndarray, keys: np.ndarray
    ) -> np.ndarray:
        # SciPy is slow to import, and batch scoring uses this class too.
        from oddmill.modalities.image.near_duplicates import merge_near_duplicate_keys

        keys = keys.copy()
        previous_rows = [
            matcher.store.read_partition(partition, [SPLIT_KEY, THUMBNAIL_SIGNATURE])
            for partition in matcher.partitions
        ]
        for indices, rows in staged.iter_rows(staged.tables, is_new):
            if THUMBNAIL_SIGNATURE in rows:
                signatures = rows[[THUMBNAIL_SIGNATURE]].assign(**{SPLIT_KEY: keys[indices]})
                previous_rows.append(merge_near_duplicate_keys(signatures, previous_rows))
                keys[indices] = previous_rows[-1][SPLIT_KEY]
        return keys
