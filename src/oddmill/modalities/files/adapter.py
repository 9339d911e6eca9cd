"""The base class for the ingestion and validation of files."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from oddmill.dataset.adapter import DataAdapter
from oddmill.dataset.rows import BLOB
from oddmill.inference.blob import Blob
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import SHA256_COLUMN, Schema
from oddmill.io.directories import SampleFile
from oddmill.validation.contract import (
    EXPECT_UNIQUE_COUNT,
    Expectation,
    infer_scale_bounds,
    make_expectation,
)


class FileAdapter(DataAdapter):
    """Describes each file by one or more rows of a manifest. The defaults give one row per file.

    Attributes:
        text_columns: The metadata that is text. It is stored even if it is not in the traits.
        per_row_columns: The metadata that is a list, with one value for each row of a file.
        max_inspected_files: How many files `init` inspects to infer the contract.
        decoder_modules: The modules on which `inspect_file` depends, for its cache key.
        data_comments: Additional keys of the `data` section that `init` writes, with comments.
        config_comments: The same for the modality's config section.
    """

    text_columns: ClassVar[tuple[str, ...]] = ()
    per_row_columns: ClassVar[tuple[str, ...]] = ()
    max_inspected_files: ClassVar[int] = 200
    decoder_modules: ClassVar[tuple[str, ...]] = ()
    data_comments: ClassVar[Mapping[str, str]] = {}
    config_comments: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def inspect_file(self, blob: Blob, schema: Schema) -> dict[str, Any]:
        """Decode a file, and return the values of `traits.metadata_columns`.

        Raises:
            DataError: The file cannot be decoded, and is quarantined.
        """

    def inspect_rows(
        self, blobs: list[Blob], positions: np.ndarray, schema: Schema
    ) -> list[dict[str, Any]]:
        """Return the metadata of labelled rows, each given by its file and `position_columns`."""
        return [self.inspect_file(blob, schema) for blob in blobs]

    def open_file(
        self, file: SampleFile, schema: Schema, digest: str = "", cache: Path | None = None
    ) -> Blob:
        """Return a blob that reads `file`. If `digest` is empty, it is computed."""
        return Blob.from_path(file.name, file.path, digest, cache)

    def is_sample(self, file: SampleFile) -> bool:
        """Return whether `file` is data, and not an annotation such as a mask."""
        return True

    def infer_config(self, files: list[SampleFile]) -> dict[str, Any]:
        """Return the settings of the modality's config section that suit `files`."""
        return {}

    def get_layout_hints(self, files: list[SampleFile]) -> list[str]:
        """Return hints for `init` to print if the directory layout may be misinterpreted."""
        return []

    def build_expectations(self, rows: pd.DataFrame, schema: Schema) -> list[Expectation]:
        """Require at least two distinct files, and metadata of a similar scale to `rows`."""
        names = [name for name in schema.traits.metadata_columns if name not in self.text_columns]
        bounds = filter(None, (infer_scale_bounds(rows[name]) for name in names))
        return [
            make_expectation(EXPECT_UNIQUE_COUNT, 20, column=SHA256_COLUMN, min_value=2),
            *bounds,
        ]

    def load_features(
        self, rows: pd.DataFrame, schema: Schema, context_rows: pd.DataFrame | None = None
    ) -> FeatureBatch:
        return replace(super().load_features(rows, schema), source_refs=rows[BLOB].to_numpy())

    def get_key_column(self, schema: Schema) -> str | None:
        return None if schema.traits.position_columns else SHA256_COLUMN
