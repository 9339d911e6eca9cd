"""The manifest of a file-backed source: a table with one row per file, or per sampled frame."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from oddmill.dataset.rows import BLOB, IS_TEST_SET
from oddmill.errors import DataError
from oddmill.inference.schema import LABEL_COLUMN, PATH_COLUMN, SHA256_COLUMN, Schema
from oddmill.io.columns import find_column_indices
from oddmill.io.directories import SampleFile, escape_filename
from oddmill.io.table import Table
from oddmill.modalities.files import get_file_modality

# Keys of a file's metadata, which exclude it from training.
_ERROR_KEY = "problem"
_MASK_KEY = "mask"


def read_file_metadata(
    file: SampleFile, schema: Schema, cache_directory: Path | None
) -> dict[str, Any]:
    """Return the digest and metadata of `file`, an error message, or a flag that it is a mask."""
    if not file.name:
        return {_ERROR_KEY: "the path is missing"}
    if not os.path.exists(file.path):  # noqa: PTH110  (`Path` raises on a long name)
        return {_ERROR_KEY: f"{escape_filename(file.name)}: no such file"}
    adapter = get_file_modality(schema.modality).get_data_adapter()
    if not adapter.is_sample(file):
        return {_MASK_KEY: True}
    metadata: dict[str, Any] = {}
    try:
        blob = adapter.open_file(file, schema, "", cache_directory)
        metadata[SHA256_COLUMN] = blob.digest
        return metadata | adapter.inspect_file(blob, schema)
    except DataError as error:
        return metadata | {_ERROR_KEY: escape_filename(str(error))}


def build_manifest(
    name: str,
    schema: Schema,
    files: list[SampleFile],
    file_metadata: list[dict[str, Any]],
    cache_directory: Path | None = None,
    listing: pd.DataFrame | None = None,
) -> Table:
    """Return the manifest of `files`. Masks are omitted, and unreadable files are malformed rows.

    Args:
        name: The name of the table.
        schema: The schema of the source.
        files: The files to describe.
        file_metadata: Each file's result of `read_file_metadata`. It may include the `BLOB`.
        cache_directory: Where the blobs cache their decoded arrays.
        listing: The user's table of `files`, which may have their labels and groups.
    """
    line_numbers = pd.RangeIndex(1, len(files) + 1) if listing is None else listing.index
    adapter = get_file_modality(schema.modality).get_data_adapter()
    metadata_columns = list(dict.fromkeys([*schema.traits.metadata_columns, *adapter.text_columns]))
    columns = [*schema.features, *metadata_columns, _ERROR_KEY, _MASK_KEY]
    rows = pd.DataFrame(file_metadata, line_numbers, columns, object)
    rows[PATH_COLUMN] = [escape_filename(file.name) for file in files]
    rows[IS_TEST_SET] = [file.is_test_set for file in files]
    rows[BLOB] = [
        metadata.get(BLOB)
        if metadata.keys() & {BLOB, _ERROR_KEY, _MASK_KEY}
        else adapter.open_file(file, schema, metadata[SHA256_COLUMN], cache_directory)
        for file, metadata in zip(files, file_metadata, strict=True)
    ]
    if listing is None:
        rows[LABEL_COLUMN] = [file.label for file in files]
        if schema.per:
            rows[schema.per] = [file.top_directory for file in files]
    else:
        listed_columns = tuple(filter(None, (schema.label, schema.group, schema.per)))
        for column, index in find_column_indices(listed_columns, tuple(listing.columns)).items():
            rows[column] = listing.iloc[:, index]
    rows = rows[rows[_MASK_KEY].isna()]
    if adapter.per_row_columns:
        rows = rows.explode(list(adapter.per_row_columns), ignore_index=True)
    dtypes = {
        column: "str" if column in adapter.text_columns else float for column in metadata_columns
    }
    extra_columns = rows[[*metadata_columns, IS_TEST_SET, BLOB]].astype(dtypes)
    frame = rows[[column for column in schema.columns if column in rows]]
    return Table(name, frame, rows[_ERROR_KEY].dropna().to_dict(), extra_columns=extra_columns)
