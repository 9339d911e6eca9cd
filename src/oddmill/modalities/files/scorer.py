"""The base class of scorers that give one score per file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oddmill.errors import DataError
from oddmill.inference.blob import Blob, decode_request_blobs, make_blob_batch
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import PATH_COLUMN
from oddmill.inference.scorer import Scorer
from oddmill.io.directories import SampleFile, list_sample_files

if TYPE_CHECKING:
    import pandas as pd


class FileScorer(Scorer):
    """Takes a directory, a DataFrame with a column `path`, or one or more paths or byte strings.

    The `source_refs` of its feature batches are the files' blobs.
    """

    def score(self, frame: Any) -> pd.DataFrame:
        """Return `score`, `p_value` and `is_anomaly`, indexed by path or like the DataFrame."""
        from oddmill.inference.result_frames import make_results_frame

        values = self.parse_inputs(frame)
        scores = self.score_batch(values)
        return make_results_frame(scores, *self.apply_threshold(scores), _make_index(frame, values))

    def explain(self, frame: Any, top: int = 1) -> pd.DataFrame:
        """Return the `top` most anomalous regions of each file."""
        from oddmill.inference.result_frames import make_attributions_frame

        values = self.parse_inputs(frame)
        return make_attributions_frame(self.explain_batch(values, top), _make_index(frame, values))

    def score_request(self, frame: pd.DataFrame) -> pd.DataFrame:
        return self.score(decode_request_blobs(frame, self.manifest.table.traits.file_noun))

    def parse_inputs(self, inputs: Any, /) -> FeatureBatch:
        schema = self.manifest.table
        noun = schema.traits.file_noun
        if hasattr(inputs, "columns"):
            if PATH_COLUMN not in inputs.columns:
                raise DataError(
                    f"a DataFrame of {noun}s needs the column {PATH_COLUMN!r}",
                    code="missing_column",
                )
            inputs = inputs[PATH_COLUMN]
        elif isinstance(inputs, str | os.PathLike) and Path(inputs).is_dir():
            files = filter(
                self.is_sample, list_sample_files(Path(inputs), schema.traits.file_suffixes)
            )
            blobs = [Blob.from_path(file.name, file.path) for file in files]
            if not blobs:
                raise DataError(f"{inputs} contains no {noun}s", code="empty_source")
            return make_blob_batch(blobs, schema)
        items = [inputs] if self.is_single_input(inputs) else inputs
        blobs = [self.make_blob(item, f"{noun} {index}") for index, item in enumerate(items)]
        return make_blob_batch(blobs, schema)

    def is_sample(self, file: SampleFile) -> bool:
        """Return whether a file in a directory is to be scored."""
        return True

    def is_single_input(self, inputs: Any) -> bool:
        """Return whether `inputs` is one file, as opposed to a collection of files."""
        return isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable)

    def make_blob(self, item: Any, name: str) -> Blob:
        """Return `item` as a blob. `name` identifies it in errors, unless `item` is a path."""
        if isinstance(item, Blob):
            return item
        if isinstance(item, str | os.PathLike):
            return Blob.from_path(os.fspath(item), Path(item))
        if isinstance(item, bytes):
            return Blob.from_bytes(name, item)
        raise DataError(
            f"{name} must be a path, bytes or decoded content, got {type(item).__name__}",
            code="invalid_input_type",
        )


def _make_index(inputs: Any, values: FeatureBatch) -> pd.Index:
    import pandas as pd

    if isinstance(inputs, pd.DataFrame | pd.Series):
        return inputs.index
    return pd.Index([blob.name for blob in values.source_refs], name=PATH_COLUMN)
