"""Finds the images or frames that labels refer to, so that they can be stored with the labels."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from oddmill.dataset.rows import BLOB, FILE, IS_TEST_SET, LINE, PARSE_ERROR, RAW, parse_typed_rows
from oddmill.errors import DataError
from oddmill.inference.blob import Blob
from oddmill.inference.schema import PATH_COLUMN, SHA256_COLUMN
from oddmill.io.columns import find_column_indices, format_names
from oddmill.io.directories import SampleFile
from oddmill.io.table import Table
from oddmill.modalities.files import get_file_modality
from oddmill.modalities.files.manifest import build_manifest
from oddmill.monitoring.log import PredictionLog
from oddmill.monitoring.media_store import MediaStore
from oddmill.project.context import Project
from oddmill.registry.batches import read_latest_snapshot


def resolve_prediction_files(project: Project, prediction_ids: list[str]) -> pd.DataFrame:
    """Return a typed row, with its blob, for each of `prediction_ids`.

    Raises:
        DataError: A prediction's file is neither in the media store nor in the stored data.
        StateError: A prediction is not in the log.
    """
    media_store = MediaStore(project)
    get_stored_blobs = cache(lambda: _index_stored_blobs(project, SHA256_COLUMN))
    predictions = PredictionLog(project).find_predictions(prediction_ids)
    blobs = []
    positions: list[list[float]] = []
    for prediction_id, (batch, index) in zip(prediction_ids, predictions, strict=True):
        digest = batch.inputs.non_numeric_columns[SHA256_COLUMN][index] if batch.inputs else ""
        path = media_store.find_path(digest)
        name = batch.ids[index] or prediction_id
        blob = Blob.from_path(name, path, digest) if path else get_stored_blobs().get(digest)
        if blob is None:
            raise DataError(
                f"the file of prediction {prediction_id} was not retained; label it by path",
                code="file_not_retained",
            )
        blobs.append(blob)
        positions.append(batch.inputs.numeric_values[index].tolist() if batch.inputs else [])
    return _build_rows(project, blobs, positions)


def resolve_file_paths(project: Project, table: Table, base_directory: Path) -> pd.DataFrame:
    """Return a typed row, with its blob, for each path in the label file `table`.

    A path is looked up in `base_directory` first, and then among the stored files of the source.

    Raises:
        DataError: A column or a file is missing, or a frame number is invalid.
    """
    schema = project.settings.data_schema
    adapter = get_file_modality(schema.modality).get_data_adapter()
    required = (PATH_COLUMN, *schema.traits.position_columns)
    if len(find_column_indices(required, tuple(table.frame.columns))) < len(required):
        raise DataError(
            f"{table.name} needs the column 'prediction_id', or else {format_names(required)}",
            code="missing_column",
        )
    stored_blobs = _index_stored_blobs(project, PATH_COLUMN)
    open_file = cache(
        lambda name: adapter.open_file(SampleFile(name, base_directory / name), schema)
    )
    blobs = []
    for line, name in zip(table.frame.index, table.get_raw_column(PATH_COLUMN) or [], strict=True):
        if name and (base_directory / name).exists():
            blobs.append(open_file(name))
        elif name in stored_blobs:
            blobs.append(stored_blobs[name])
        else:
            raise DataError(
                f"{table.name}, row {line}: neither {base_directory} nor the source has {name!r}",
                code="missing_file",
            )
    positions: list[list[str | None]] = [[] for _ in blobs]
    for column in schema.traits.position_columns:
        cells = table.get_raw_column(column) or []
        for line, cell, position in zip(table.frame.index, cells, positions, strict=True):
            if not (cell or "").isdecimal():
                raise DataError(
                    f"{table.name}, row {line}: {cell!r} is not a {column} number",
                    code="invalid_value",
                )
            position.append(cell)
    return _build_rows(project, blobs, positions)


def _index_stored_blobs(project: Project, key_column: str) -> dict[str | None, Blob]:
    blobs: dict[str | None, Blob] = {}
    for batch in read_latest_snapshot(project).batches:
        rows = project.partition_store.read_batch(batch) if batch.parts else pd.DataFrame()
        if BLOB in rows:
            blobs |= rows.set_index(key_column)[BLOB].dropna().to_dict()
    return blobs


def _build_rows(project: Project, blobs: list[Blob], positions: list[Any]) -> pd.DataFrame:
    schema = project.settings.data_schema
    files = [SampleFile(blob.name, Path()) for blob in blobs]
    adapter = get_file_modality(schema.modality).get_data_adapter()
    metadata = adapter.inspect_rows(blobs, np.array(positions, float), schema)
    records = [
        record | {SHA256_COLUMN: blob.digest, BLOB: blob}
        for record, blob in zip(metadata, blobs, strict=True)
    ]
    manifest = build_manifest("labels", schema, files, records)
    rows = parse_typed_rows(manifest, schema.model_copy(update={"label": None}))
    return rows.drop(columns=[PARSE_ERROR, RAW, FILE, LINE, IS_TEST_SET])
