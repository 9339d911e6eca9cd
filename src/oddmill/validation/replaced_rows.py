"""Where ids are unique, excludes a row from training once a later admitted row has its id."""

import logging

import numpy as np
import pandas as pd

from oddmill.dataset.ranges import mask_to_ranges, ranges_to_mask
from oddmill.dataset.rows import LABEL, hash_rows
from oddmill.dataset.snapshot import LABELS_ORIGIN, AdmittedBatch
from oddmill.dataset.store import PartitionStore
from oddmill.inference.schema import Schema

logger = logging.getLogger("oddmill")

_MIN_PAIRS = 20
_MAX_PAIRS = 500
# In standard deviations.
_TOLERANCE = 0.25
_MIN_AGREEMENT = 0.3


def exclude_replaced_rows(
    batches: list[AdmittedBatch], store: PartitionStore, schema: Schema
) -> list[AdmittedBatch]:
    """Return `batches` with the replaced rows left out. A row with a recorded label stays.

    A file whose rows are unrelated to the earlier rows with their ids has restarted its ids, and
    replaces nothing.
    """
    starts = np.cumsum([0, *(batch.row_count for batch in batches)])
    hashes = np.zeros(starts[-1], np.uint64)
    is_labelled = np.zeros(starts[-1], bool)
    for batch, start in zip(batches, starts, strict=False):
        for rows in store.iter_chunks(batch, batch.left_out, [schema.id or "", LABEL]):
            if schema.id in rows and batch.origin != LABELS_ORIGIN:
                has_id = rows[schema.id].notna()
                hashes[start + rows.index] = np.where(has_id, hash_rows(rows, [schema.id or ""]), 0)
                is_labelled[start + rows.index] = rows[LABEL].notna() if LABEL in rows else False
    order = np.argsort(hashes, kind="stable")
    hashes = hashes[order]
    duplicates = np.flatnonzero((hashes[1:] == hashes[:-1]) & (hashes[1:] != 0))
    pairs = pd.DataFrame({"earlier": order[duplicates], "later": order[duplicates + 1]})
    batch_indices = [starts.searchsorted(pairs[side], "right") - 1 for side in pairs]

    is_replaced = np.zeros(starts[-1], bool)
    restarted_origin = None
    for (first, second), group in pairs.groupby(batch_indices):
        sample = group.iloc[:_MAX_PAIRS]
        if len(group) < _MIN_PAIRS or _are_related(
            _read_rows(store, batches[first], sample["earlier"] - starts[first]),
            _read_rows(store, batches[second], sample["later"] - starts[second]),
            schema,
        ):
            is_replaced[group["earlier"]] = True
        else:
            restarted_origin = batches[second].origin
    is_replaced &= ~is_labelled
    if restarted_origin:
        logger.info(
            f"  {restarted_origin} reuses ids for unrelated rows, so it replaces none; set"
            " `data.unique_ids: false` if ids restart"
        )
    if is_replaced.any():
        logger.info(f"  {is_replaced.sum():,} rows are replaced by later rows with their ids")
    masks = np.split(is_replaced, starts[1:-1])
    return [_exclude_rows(batch, mask) for batch, mask in zip(batches, masks, strict=False)]


def _exclude_rows(batch: AdmittedBatch, mask: np.ndarray) -> AdmittedBatch:
    is_excluded = ranges_to_mask(batch.left_out, batch.row_count) | mask
    return batch.model_copy(update={"left_out": mask_to_ranges(is_excluded)})


def _read_rows(store: PartitionStore, batch: AdmittedBatch, indices: pd.Series) -> pd.DataFrame:
    is_skipped = np.ones(batch.row_count, bool)
    is_skipped[indices] = False
    return store.read_batch(batch, is_skipped).loc[indices].reset_index(drop=True)


def _are_related(earlier: pd.DataFrame, later: pd.DataFrame, schema: Schema) -> bool:
    """Return whether paired rows agree more than unpaired ones, by Cohen's kappa over columns."""
    shuffled = later.sample(frac=1, random_state=0).reset_index(drop=True)
    kappas = []
    for name in (name for name in schema.features if name in earlier and name in later):
        paired = _measure_agreement(earlier[name], later[name])
        chance = _measure_agreement(earlier[name], shuffled[name])
        if chance < 0.9:
            kappas.append((paired - chance) / (1 - chance))
    return not kappas or np.mean(kappas) >= _MIN_AGREEMENT


def _measure_agreement(first: pd.Series, second: pd.Series) -> float:
    if first.dtype == second.dtype == float:
        is_equal = (first - second).abs() <= _TOLERANCE * first.std()
    else:
        is_equal = first.astype("str") == second.astype("str")
    return float((is_equal | (first.isna() & second.isna())).mean())
