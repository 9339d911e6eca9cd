"""The rows of one training run, and their division into folds and calibration rows."""

from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from oddmill.dataset.rows import (
    BATCH_INDEX,
    DIGEST,
    IS_MODEL_SELECTED,
    IS_TEST_SET,
    SPLIT,
    SPLIT_KEY,
    Split,
    add_missing_feature_columns,
    get_anomaly_types,
    get_flag_mask,
    hash_with_occurrence,
    load_feature_batch,
)
from oddmill.errors import DataError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import Schema
from oddmill.modality import get_modality

MIN_EVALUATION_ANOMALIES = 10
FOLD_COUNT = 5


@dataclass(frozen=True)
class Sample:
    """Typed rows with their metadata. Every array has one entry per row.

    Attributes:
        keys: The split keys. Rows with one key are not independent.
        splits: The `Split` of each row.
        anomaly_types: None if unlabelled, '' if labelled normal, and otherwise the anomaly type.
        is_model_selected: Whether the row was labelled because a model flagged it.
        is_test_set: Whether the row belongs to the user's test set.
        sample_hashes: A distinct hash of each row, for deterministic sampling.
        batch_indices: The batch of each row, in order of arrival.
    """

    feature_batch: FeatureBatch
    keys: np.ndarray
    splits: np.ndarray
    anomaly_types: np.ndarray
    is_model_selected: np.ndarray
    is_test_set: np.ndarray
    sample_hashes: np.ndarray
    batch_indices: np.ndarray

    @classmethod
    def from_frame(
        cls, rows: pd.DataFrame, schema: Schema, context_rows: pd.DataFrame | None = None
    ) -> Sample:
        """Convert stored `rows`, sorted by key so that the order of the source has no effect.

        `context_rows` are those from which a sequence takes each row's history. They default to
        `rows`.
        """
        context_rows = rows if context_rows is None else context_rows
        rows = rows.iloc[np.lexsort([rows[DIGEST], rows[SPLIT_KEY]])]
        return cls(
            load_feature_batch(add_missing_feature_columns(rows, schema), schema, context_rows),
            rows[SPLIT_KEY].to_numpy(),
            rows[SPLIT].to_numpy(),
            get_anomaly_types(rows, schema),
            get_flag_mask(rows, IS_MODEL_SELECTED),
            get_flag_mask(rows, IS_TEST_SET),
            hash_with_occurrence(rows[DIGEST].to_numpy()),
            rows[BATCH_INDEX].to_numpy() if BATCH_INDEX in rows else np.zeros(len(rows), int),
        )

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, indices: np.ndarray) -> Sample:
        """Return the rows at `indices`, which may also be a mask."""
        arrays = (getattr(self, field.name)[indices] for field in fields(self)[1:])
        return Sample(self.feature_batch.take(indices), *arrays)

    def sample_indices(
        self, mask: np.ndarray, max_rows: int, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """Return the sorted indices of at most `max_rows` rows in `mask` from each class.

        The limit is per class, so that rare anomalies are retained. Without `rng`, the rows with
        the lowest `sample_hashes` are selected, so that new rows change the sample minimally.
        """
        samples = []
        for is_in_class in (self.is_anomalous, ~self.is_anomalous):
            indices = np.flatnonzero(mask & is_in_class)
            if rng:
                indices = rng.permutation(indices)
            else:
                indices = indices[self.sample_hashes[indices].argsort()]
            samples.append(indices[:max_rows])
        return np.sort(np.concatenate(samples))

    def purge_adjacent_rows(self, indices: np.ndarray, held_out: np.ndarray) -> np.ndarray:
        """Return `indices` without the normal rows that are adjacent in time to `held_out` rows.

        Such rows are correlated with the held-out ones, and would leak them into training.
        """
        adapter = get_modality(self.feature_batch.schema.modality).get_data_adapter()
        return indices[
            ~adapter.find_adjacent_rows(self.feature_batch, held_out)[indices]
            | self.is_anomalous[indices]
        ]

    @property
    def is_anomalous(self) -> np.ndarray:
        return self.anomaly_types.astype(bool)

    @property
    def is_known_normal(self) -> np.ndarray:
        return self.anomaly_types == ""


@dataclass(frozen=True)
class SplitPlan:
    """Indices into a `Sample`.

    Attributes:
        folds: The training indices and the held-out indices of each fold.
        final_train_indices: The rows to which the winner is refitted.
        calibration_indices: None if the data is cross-fitted. Each row is then held out in one
            fold, and those scores calibrate the final model.
        reassigned_to_train: Gate rows that are used in training, because they are rare anomalies.
    """

    folds: list[tuple[np.ndarray, np.ndarray]]
    final_train_indices: np.ndarray
    calibration_indices: np.ndarray | None
    reassigned_to_train: np.ndarray


def split_sample(sample: Sample, max_rows: int, seed: int) -> SplitPlan:
    """Plan one holdout fold, or cross-fitting if `sample` is small.

    A model trains on at most `max_rows` rows of each class.

    Raises:
        DataError: There are too few normal rows or groups.
    """
    rng = np.random.default_rng(seed)
    traits = sample.feature_batch.schema.traits
    is_anomalous = sample.is_anomalous
    is_usable_anomaly = sample.is_anomalous & ~sample.is_test_set
    is_rare_anomaly = is_usable_anomaly & (is_usable_anomaly.sum() <= MIN_EVALUATION_ANOMALIES)
    is_usable = (sample.splits != Split.GATE) | is_rare_anomaly
    _check_sample_size(sample, is_usable & ~is_anomalous)
    reassigned_indices = np.flatnonzero(is_rare_anomaly & (sample.splits == Split.GATE))
    # Rows that a model selected for labelling would bias evaluation and calibration.
    is_train_only = is_rare_anomaly | sample.is_model_selected

    def draw_indices(mask: np.ndarray, max_count: int) -> np.ndarray:
        # Sampling files by hash selects the same ones again, whose features are cached.
        return sample.sample_indices(mask, max_count, None if traits.is_file_backed else rng)

    split_masks = [
        (sample.splits == split) & ~is_anomalous & ~is_train_only
        for split in (Split.SELECT, Split.CALIBRATE, Split.TRAIN)
    ]
    min_group_count = min(len(np.unique(sample.keys[mask])) for mask in split_masks)
    if (is_usable & ~is_anomalous).sum() < traits.min_holdout_rows or min_group_count < 5:
        final_indices = sample.purge_adjacent_rows(draw_indices(is_usable, max_rows), ~is_usable)
        keys, group_indices = np.unique(sample.keys[final_indices], return_inverse=True)
        fold_indices = np.where(
            is_train_only[final_indices],
            -1,
            (rng.permutation(len(keys)) % FOLD_COUNT)[group_indices],
        )
        unpurged_folds = [
            (final_indices[fold_indices != index], final_indices[fold_indices == index])
            for index in range(FOLD_COUNT)
        ]
        folds = [
            (sample.purge_adjacent_rows(train_indices, held_out_indices), held_out_indices)
            for train_indices, held_out_indices in unpurged_folds
        ]
        folds = [
            (train_indices, held_out_indices)
            for train_indices, held_out_indices in folds
            if (~is_anomalous[held_out_indices]).any()
        ]
        return SplitPlan(folds, final_indices, None, reassigned_indices)

    is_selection = (sample.splits == Split.SELECT) & ~is_train_only
    is_calibration = split_masks[1]
    is_train = is_usable & ~is_selection & ~is_calibration
    holdout_fold = (
        sample.purge_adjacent_rows(draw_indices(is_train, max_rows), is_selection),
        draw_indices(is_selection, traits.max_selection_rows),
    )
    final_indices = sample.purge_adjacent_rows(
        draw_indices(is_train | is_selection, max_rows), is_calibration | ~is_usable
    )
    if traits.reuses_selection_model and len(holdout_fold[0]) >= max_rows:
        # Another sample of the same size would only cost a second training.
        final_indices = holdout_fold[0]
    return SplitPlan(
        [holdout_fold],
        final_indices,
        draw_indices(is_calibration, traits.max_calibration_rows),
        reassigned_indices,
    )


def _check_sample_size(sample: Sample, is_normal: np.ndarray) -> None:
    schema = sample.feature_batch.schema
    traits = schema.traits
    row_count = is_normal.sum()
    if row_count < traits.min_rows <= len(sample) and sample.is_anomalous.mean() > 0.5:
        labels = ", ".join(map(repr, pd.Series(sample.anomaly_types).value_counts().index[:4]))
        raise DataError(
            f"only {row_count} rows are not labelled as anomalies in column {schema.label!r}; "
            f"set `normal` to the label of normal rows (the most frequent are {labels})",
            code="too_few_normal_rows",
        )
    if row_count < traits.min_rows:
        raise DataError(
            f"training needs at least {traits.min_rows} {traits.row_noun}, got {row_count}",
            code="too_few_rows",
        )
    group_count = len(np.unique(sample.keys[is_normal]))
    if group_count < FOLD_COUNT:
        if traits.dependence > 1 and not schema.group:
            unit = "time segments"
        elif traits.is_file_backed and not schema.group:
            unit = traits.row_noun
        else:
            unit = f"values of {schema.group or schema.id!r}"
        raise DataError(
            f"training needs at least {FOLD_COUNT} different {unit}, got {group_count}",
            code="too_few_groups",
        )
