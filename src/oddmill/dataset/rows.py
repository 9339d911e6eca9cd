"""The stored form of typed rows: internal columns, row hashes and split assignment."""

import json
from enum import IntEnum

import numpy as np
import pandas as pd

from oddmill.inference.feature_batch import FeatureBatch, parse_frame
from oddmill.inference.parsing import normalize_category_column
from oddmill.inference.schema import Schema
from oddmill.inference.streams import Stream, compute_series_ids
from oddmill.io.columns import find_column_indices
from oddmill.io.files import hash_json
from oddmill.io.strings import cell_to_text, parse_labels
from oddmill.io.table import Table
from oddmill.modality import get_modality

# Rows with equal keys are in the same split.
SPLIT_KEY = "_oddmill_key"
SPLIT = "_oddmill_role"
DIGEST = "_oddmill_digest"
FEATURE_HASH = "_oddmill_features"
FILE = "_oddmill_file"
LINE = "_oddmill_line"
PARSE_ERROR = "_oddmill_problem"
# The original cells of an unreadable row, as JSON.
RAW = "_oddmill_raw"
# A recorded label, as opposed to the source's label column.
LABEL = "_oddmill_label"
# The row was labelled because a model flagged it, so it is not part of a random sample.
IS_MODEL_SELECTED = "_oddmill_picked"
IS_TEST_SET = "_oddmill_reserved"
THUMBNAIL_SIGNATURE = "_oddmill_sketch"
# The `Blob` of an image or a clip. Never stored.
BLOB = "_oddmill_content"
# The index of a row's batch, in order of arrival.
BATCH_INDEX = "_oddmill_batch"

SMALL_DATASET_ROWS = 1_000

_CHUNK_SIZE = 1 << 16


class Split(IntEnum):
    """What a row is used for. The values are stored."""

    TRAIN = 0
    SELECT = 1
    CALIBRATE = 2
    GATE = 3


def get_anomaly_types(rows: pd.DataFrame, schema: Schema) -> np.ndarray:
    """Return, for each of `rows`, None if it is unlabelled, '' if normal, or else its anomaly type.

    A recorded label overrides the source's label column.
    """
    if schema.label in rows:
        types = parse_labels(rows[schema.label], schema.normal)
    else:
        types = np.full(len(rows), None)
    return np.where(rows[LABEL].notna(), rows[LABEL], types) if LABEL in rows else types


def parse_typed_rows(table: Table, schema: Schema) -> pd.DataFrame:
    """Parse those columns of `schema` that `table` has. Unreadable rows get a `PARSE_ERROR`."""
    column_indices = find_column_indices(schema.columns, tuple(table.frame.columns.tolist()))
    features = {name: kind for name, kind in schema.features.items() if name in column_indices}
    table_schema = Schema(
        features=features, **schema.model_dump(include={"spelling", "time", "modality"})
    )
    row_count = len(table.frame)
    errors = np.full(row_count, None, object)
    rows = pd.DataFrame(index=pd.RangeIndex(row_count))
    if features:
        values = parse_frame(table.frame, table_schema, table.separator, table.dialect)
        rows = values.to_frame()
        for position, (column, reason) in values.errors.items():
            errors[position] = f"{column}: {reason}"
    if table.malformed:
        positions = table.frame.index.get_indexer(list(table.malformed))
        errors[positions] = list(table.malformed.values())

    unreadable_indices = np.flatnonzero(pd.notna(errors))
    raw_rows = np.full(row_count, None, object)
    cells = table.frame.iloc[unreadable_indices, list(column_indices.values())].to_numpy(object)
    raw_rows[unreadable_indices] = [
        json.dumps(dict(zip(column_indices, map(cell_to_text, row), strict=True))) for row in cells
    ]
    texts = {
        name: normalize_category_column(table.frame.iloc[:, index])
        for name, index in column_indices.items()
        if name not in features
    }
    texts |= {PARSE_ERROR: errors, RAW: raw_rows, FILE: np.full(row_count, table.name, object)}
    metadata = pd.DataFrame(texts, dtype="str").assign(**{LINE: table.frame.index.to_numpy()})
    extras = [] if table.extra_columns is None else [table.extra_columns.reset_index(drop=True)]
    return pd.concat([rows, metadata, *extras], axis=1)


def get_flag_mask(rows: pd.DataFrame, column: str) -> np.ndarray:
    """Return a mask of the `rows` in which `column` is true. An absent column is false."""
    return rows[column].eq(True).to_numpy(bool) if column in rows else np.zeros(len(rows), bool)


def load_feature_batch(
    rows: pd.DataFrame, schema: Schema, context_rows: pd.DataFrame | None = None
) -> FeatureBatch:
    """Return the features of stored rows. See `DataAdapter.load_features`."""
    adapter = get_modality(schema.modality).get_data_adapter()
    return adapter.load_features(rows, schema, context_rows)


def add_missing_feature_columns(rows: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Return `rows` with a column of missing values for each feature that they lack."""
    missing_names = [name for name in schema.features if name not in rows]
    return rows.reindex(columns=[*rows.columns, *missing_names]) if missing_names else rows


def build_stream(rows: pd.DataFrame, schema: Schema) -> Stream:
    """Return the stream of the stored `rows` of a time series."""
    values = parse_frame(add_missing_feature_columns(rows, schema), schema)
    return Stream(values, compute_series_ids(values, pd.factorize(rows[FILE])[0]))


def hash_rows(rows: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """Return a 64-bit hash of each row's values in `columns`, whose order does not matter."""
    columns = sorted(columns)
    if not columns:
        return np.zeros(len(rows), np.uint64)
    # Adding zero gives -0.0 the bits of 0.0.
    cells = pd.DataFrame(
        {name: rows[name] + 0.0 if rows[name].dtype == float else rows[name] for name in columns}
    )
    hashes = pd.util.hash_pandas_object(cells, index=False).to_numpy()
    return hashes ^ np.uint64(int(hash_json(columns)[:16], 16))


def hash_features(rows: pd.DataFrame, schema: Schema) -> np.ndarray:
    """Return a 64-bit hash of each row's values in the feature columns that `rows` have."""
    return hash_rows(rows, [name for name in schema.features if name in rows])


def hash_with_occurrence(hashes: np.ndarray, earlier_counts: np.ndarray | int = 0) -> np.ndarray:
    """Combine each row hash with its occurrence index, so that duplicate rows get distinct keys.

    `earlier_counts` is the number of occurrences of each hash before the start of `hashes`.
    """
    keys = _compute_occurrence_indices(hashes)
    keys += earlier_counts
    for start in range(0, len(keys), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        keys[chunk] = pd.util.hash_array(hashes[chunk] + pd.util.hash_array(keys[chunk]))
    return keys


def _compute_occurrence_indices(hashes: np.ndarray) -> np.ndarray:
    # Sorting takes a third of the memory of a hash table.
    occurrences = np.zeros(len(hashes), np.uint64)
    sorted_hashes = np.sort(hashes)
    duplicates = np.flatnonzero(sorted_hashes[1:] == sorted_hashes[:-1]) + 1
    if len(duplicates):
        offsets = duplicates - sorted_hashes.searchsorted(sorted_hashes[duplicates])
        occurrences[np.argsort(hashes, kind="stable")[duplicates]] = offsets
    return occurrences


def match_hashes(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return, for each hash in `left`, the index of an equal one in `right`, or -1.

    No index is used twice.
    """
    matches = np.full(len(left), -1)
    # One bucket at a time, since sorting takes several times the memory of its input.
    bucket_count = len(left) // _CHUNK_SIZE // 8 + 1
    left_buckets = (left % np.uint64(bucket_count)).astype(np.uint16)
    right_buckets = (right % np.uint64(bucket_count)).astype(np.uint16)
    for bucket in range(bucket_count):
        left_order = np.flatnonzero(left_buckets == bucket)
        left_order = left_order[left[left_order].argsort(kind="stable")]
        right_order = np.flatnonzero(right_buckets == bucket)
        right_order = right_order[right[right_order].argsort(kind="stable")]
        if len(right_order):
            sorted_left = left[left_order]
            sorted_right = right[right_order]
            # The nth occurrence on the left pairs with the nth occurrence on the right.
            indices = sorted_right.searchsorted(sorted_left) - sorted_left.searchsorted(sorted_left)
            indices += np.arange(len(sorted_left))
            is_equal = sorted_right.take(indices, mode="clip") == sorted_left
            is_match = is_equal & (indices < len(sorted_right))
            matches[left_order[is_match]] = right_order[indices[is_match]]
    return matches


def assign_splits(keys: np.ndarray, is_test_set: np.ndarray, existing_row_count: int) -> np.ndarray:
    """Return the split of each new row from its key.

    A small first batch assigns no rows to the gate, so later batches of a small dataset assign
    more. An `is_test_set` row goes to the gate, unless a row outside the test set has its key.
    """
    if existing_row_count + (~is_test_set).sum() < SMALL_DATASET_ROWS:
        splits = compute_default_splits(keys, 0.3 if existing_row_count else 0.0)
    else:
        splits = compute_default_splits(keys)
    if is_test_set.any():
        splits[~np.isin(keys, keys[~is_test_set])] = Split.GATE
    return splits


def compute_default_splits(keys: np.ndarray, gate_fraction: float = 0.1) -> np.ndarray:
    """Map `keys` to splits: `gate_fraction` to the gate, 15% to calibration, 10% to selection."""
    splits = np.array([Split.GATE, Split.CALIBRATE, Split.SELECT, Split.TRAIN], np.int8)
    chunks = np.array_split(keys, len(keys) // _CHUNK_SIZE + 1)
    uniforms = ((pd.util.hash_array(chunk) >> np.uint64(11)) / 2.0**53 for chunk in chunks)
    bounds = np.cumsum([gate_fraction, 0.15, 0.1])
    return np.concatenate([splits[bounds.searchsorted(chunk, side="right")] for chunk in uniforms])
