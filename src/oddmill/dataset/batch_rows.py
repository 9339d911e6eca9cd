"""Reads admitted rows together with the index of their batch."""

from collections.abc import Callable, Collection, Iterator, Mapping

import pandas as pd

from oddmill.dataset.rows import BATCH_INDEX, FEATURE_HASH
from oddmill.dataset.snapshot import AdmittedBatch
from oddmill.dataset.store import PartitionStore

type ChunkReader = Callable[[Collection[str] | None], Iterator[pd.DataFrame]]
"""Starts a new pass over the rows, with at least the requested columns, or with all for None."""


def iter_batch_chunks(
    store: PartitionStore, batches: Mapping[int, AdmittedBatch], columns: Collection[str] | None
) -> Iterator[pd.DataFrame]:
    """Yield `columns` of the admitted rows of `batches`, whose keys become `BATCH_INDEX`."""
    for batch_index, batch in batches.items():
        yield from (
            add_batch_index(rows, batch_index)
            for rows in store.iter_chunks(batch, batch.left_out, columns)
        )


def add_batch_index(rows: pd.DataFrame, batch_index: int) -> pd.DataFrame:
    """Return `rows` with a `BATCH_INDEX` column, and without `FEATURE_HASH`."""
    column = pd.Series(batch_index, rows.index, name=BATCH_INDEX)
    return pd.concat([rows.drop(columns=FEATURE_HASH, errors="ignore"), column], axis=1)
