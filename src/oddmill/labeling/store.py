"""Recorded labels: stored with the data, listed in the ledger, and applied at each ingest."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from oddmill.dataset.observations import match_observations
from oddmill.dataset.rows import (
    BLOB,
    IS_MODEL_SELECTED,
    LABEL,
    THUMBNAIL_SIGNATURE,
    get_flag_mask,
    hash_features,
    hash_rows,
    parse_typed_rows,
)
from oddmill.dataset.snapshot import LABELS_ORIGIN, Partition
from oddmill.inference.schema import Schema
from oddmill.io.table import Table
from oddmill.project.context import Project
from oddmill.registry.batches import list_label_partitions
from oddmill.registry.data_versions import push_data_files, restore_partition
from oddmill.registry.ledger.details import LabelDetails
from oddmill.registry.ledger.entries import Change, Entry
from oddmill.registry.ledger.store import Ledger

# Marks a stored label whose row was not known, so that its missing features are not compared.
ID_ONLY = "_oddmill_id_only"

_MAX_TYPES = 50
# The names of the features whose values a label includes. Never stored.
_FEATURE_NAMES = "_oddmill_feature_names"


def record_labels(project: Project, labels: pd.DataFrame, reason: str) -> Entry:
    """Store `labels` as a partition, and return the ledger entry that records it with `reason`.

    `labels` has the columns `LABEL` and `IS_MODEL_SELECTED`, and the id, the features or both.
    """
    partition = project.partition_store.write_partition(labels.reset_index(drop=True), "labels")
    push_data_files(project, partition.stored_files)
    types = labels[LABEL][labels[LABEL] != ""]
    details = LabelDetails(
        reason=reason,
        rows=len(labels),
        anomalies=len(types),
        types=types.value_counts().head(_MAX_TYPES).to_dict(),
        partition=partition,
    )
    return Ledger(project).append_change(Change("label", partition.sha256[:12], details))


class LabelStore:
    """All recorded labels. A later one overrides an earlier one on the same observation.

    A label belongs to the row with its id and its values, since ids may repeat. One without values
    belongs to its id, and one without an id to its values.
    """

    def __init__(self, project: Project, schema: Schema) -> None:
        stored = [
            _read_label_partition(project, partition, schema)
            for partition in list_label_partitions(Ledger(project))
        ]
        self._schema = schema
        self._labels = pd.concat(stored, ignore_index=True) if stored else pd.DataFrame()
        if not stored:
            return
        # Files in different directories often share a name.
        self._id_column = None if schema.traits.is_file_backed else schema.id
        self._has_id = np.zeros(len(self._labels), bool)
        self._keys = hash_features(self._labels, schema)
        if self._id_column:
            self._has_id = self._labels[self._id_column].notna().to_numpy()
            with_id = hash_rows(self._labels, [self._id_column, *schema.features])
            self._keys = np.where(self._has_id, with_id, self._keys)
        self._feature_names = self._labels.pop(_FEATURE_NAMES)

    def apply_labels(self, rows: pd.DataFrame, matched_keys: set[str]) -> pd.DataFrame:
        """Return typed source `rows` with their labels, and add those to `matched_keys`."""
        if self._labels.empty:
            return rows
        latest = np.full(len(rows), -1)
        for row_indices, label_indices in self._match_labels(rows):
            np.maximum.at(latest, row_indices, label_indices)
            matched_keys.update(map(str, self._keys[label_indices]))
        labels = self._labels[[LABEL, IS_MODEL_SELECTED]].reindex(latest)
        # A normal row of the source belongs to an unbiased sample, however it was selected.
        is_model_selected = labels[IS_MODEL_SELECTED].eq(True) & (labels[LABEL] != "")
        columns = {LABEL: labels[LABEL].array, IS_MODEL_SELECTED: is_model_selected.to_numpy()}
        return pd.concat([rows, pd.DataFrame(columns, rows.index)], axis=1)

    def get_unmatched_rows(self, matched_keys: list[str]) -> list[pd.DataFrame]:
        """Return the labelled rows that the source lacks, such as served ones, as one frame.

        `matched_keys` come from `apply_labels`. The list is empty if there are no labels.
        """
        if self._labels.empty:
            return []
        is_complete = self._feature_names.map(len) == len(self._schema.features)
        is_unmatched = is_complete & ~np.isin(self._keys, np.array(matched_keys, np.uint64))
        is_last = ~pd.Index(self._keys).duplicated(keep="last")
        rows = self._labels[is_unmatched & is_last]
        # A later label that gives only the id applies to the values of an earlier one.
        latest = rows.index.to_numpy(copy=True)
        for row_indices, label_indices in self._match_labels(rows):
            np.maximum.at(latest, row_indices, label_indices)
        columns = {name: self._labels[name].array[latest] for name in (LABEL, IS_MODEL_SELECTED)}
        return [rows.assign(**columns).reset_index(drop=True)]

    def _match_labels(self, rows: pd.DataFrame) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield positions of `rows`, and of the labels that belong to them."""
        if len(without_id := np.flatnonzero(~self._has_id)):
            latest = pd.Series(without_id).groupby(self._keys[without_id]).last()
            matches = latest.index.get_indexer(hash_features(rows, self._schema))
            yield np.flatnonzero(matches >= 0), latest.to_numpy()[matches[matches >= 0]]
        for features in self._feature_names[self._has_id].unique():
            indices = np.flatnonzero(self._has_id & self._feature_names.isin([features]))
            labels = self._labels.iloc[indices]
            row_indices, matches = match_observations(rows, labels, self._id_column or "", features)
            yield row_indices, indices[matches]


def _read_label_partition(project: Project, partition: Partition, schema: Schema) -> pd.DataFrame:
    restore_partition(project, partition, project.paths.batches)
    stored = project.partition_store.read_partition(partition)
    features = tuple(name for name in schema.features if name in stored)
    cells = stored.reindex(columns=[name for name in schema.columns if name != schema.label])
    label_columns = stored[[LABEL, IS_MODEL_SELECTED]].copy()
    label_columns[_FEATURE_NAMES] = [
        () if is_id_only else features for is_id_only in get_flag_mask(stored, ID_ONLY)
    ]
    extras = (
        stored.filter([*schema.traits.metadata_columns, THUMBNAIL_SIGNATURE, BLOB])
        if schema.traits.is_file_backed
        else None
    )
    rows = parse_typed_rows(Table(LABELS_ORIGIN, cells, extra_columns=extras), schema)
    return pd.concat([rows, label_columns], axis=1)
