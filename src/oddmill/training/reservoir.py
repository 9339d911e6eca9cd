"""A bounded sample of a table's rows that does not depend on their order (bottom-k sampling).

Each row has a hash of its content, and each stratum retains the rows with the lowest hashes. So
sampling an earlier sample together with new rows equals sampling all rows.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from oddmill.dataset.rows import (
    BATCH_INDEX,
    DIGEST,
    IS_MODEL_SELECTED,
    SPLIT,
    SPLIT_KEY,
    Split,
    get_anomaly_types,
    get_flag_mask,
    hash_with_occurrence,
)
from oddmill.settings import Settings

_SAMPLE_HASH = "_oddmill_draw"
_ROWS_PER_ANOMALY_TYPE = 100
_MAX_BUFFERED_ROWS = 100_000


def sample_reservoir(
    chunks: Iterable[pd.DataFrame], settings: Settings, previous_sample: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return the rows that training and the gate can use, from `chunks` and `previous_sample`."""
    frames = [] if previous_sample is None else [previous_sample]
    for rows in chunks:
        hashes = hash_with_occurrence(rows[SPLIT_KEY].to_numpy() + rows[DIGEST].to_numpy())
        frames.append(pd.concat([rows, pd.Series(hashes, rows.index, name=_SAMPLE_HASH)], axis=1))
        if sum(map(len, frames[1:] or frames)) > _MAX_BUFFERED_ROWS:
            frames = [_downsample_frames(frames, settings)]
    return _downsample_frames(frames, settings)


def _downsample_frames(frames: list[pd.DataFrame], settings: Settings) -> pd.DataFrame:
    """Concatenate `frames`, and retain each stratum's quota of rows."""
    rows = pd.concat(frames, ignore_index=True)
    traits = settings.modality.traits
    max_train_rows = max(settings.training.max_rows, traits.max_calibration_rows)
    # The final model trains on the union of the first two splits, so their ratio is preserved.
    max_rows_by_split = {
        Split.TRAIN: max_train_rows,
        Split.SELECT: max_train_rows // 6,
        Split.CALIBRATE: traits.max_calibration_rows,
    }
    anomaly_types = get_anomaly_types(rows, settings.data_schema)
    splits = rows[SPLIT].to_numpy()
    is_anomalous = anomaly_types.astype(bool)
    is_model_selected = get_flag_mask(rows, IS_MODEL_SELECTED)
    hashes = rows[_SAMPLE_HASH].to_numpy()
    is_retained = np.zeros(len(rows), bool)
    for stratum, gate_factor in (
        (is_anomalous, 4),
        (~is_anomalous & is_model_selected, 1),
        (~is_anomalous & ~is_model_selected, 2),
    ):
        for split, count in max_rows_by_split.items():
            indices = np.flatnonzero(stratum & (splits == split))
            is_retained[_select_lowest_hashes(indices, hashes, count)] = True
        gate_indices = np.flatnonzero(stratum & (splits == Split.GATE))
        newest_first = np.lexsort(
            [hashes[gate_indices], -rows[BATCH_INDEX].to_numpy()[gate_indices]]
        )
        is_retained[gate_indices[newest_first[: gate_factor * traits.max_gate_rows]]] = True
    # A quota per anomaly type keeps rare types in the sample.
    anomaly_indices = np.flatnonzero(is_anomalous)
    group_keys = [anomaly_types[anomaly_indices], splits[anomaly_indices]]
    for positions in pd.Series(anomaly_indices).groupby(group_keys).indices.values():
        indices = anomaly_indices[positions]
        is_retained[_select_lowest_hashes(indices, hashes, _ROWS_PER_ANOMALY_TYPE)] = True
    return rows if is_retained.all() else rows[is_retained].reset_index(drop=True)


def _select_lowest_hashes(indices: np.ndarray, hashes: np.ndarray, count: int) -> np.ndarray:
    if len(indices) <= count:
        return indices
    return indices[hashes[indices] <= np.partition(hashes[indices], count - 1)[count - 1]]
