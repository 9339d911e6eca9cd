"""Reports the quarantined rows of a batch, with their reasons and their original cells."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from oddmill.dataset.rows import FILE, LINE, PARSE_ERROR, RAW
from oddmill.dataset.snapshot import Batch
from oddmill.dataset.store import PartitionStore
from oddmill.io.columns import get_user_columns
from oddmill.io.writers import TableWriter

# Otherwise the report of an entirely invalid batch would be a second copy of it.
_MAX_REPORTED_ROWS = 100_000


def write_quarantine_report(
    path: Path, store: PartitionStore, batch: Batch, mask: np.ndarray, reasons: dict[int, str]
) -> None:
    """Write the rows of `batch` that `mask` selects to `path`, or delete it if there are none.

    `reasons` are for the readable rows, by position. The others show their parse error.
    """
    if not mask.any():
        path.unlink(missing_ok=True)
        return
    is_reported = mask.copy()
    is_reported[np.flatnonzero(mask)[_MAX_REPORTED_ROWS:]] = False
    columns = None
    with TableWriter(path) as writer:
        for rows in store.iter_chunks(batch, excluded=~is_reported):
            columns = columns or get_user_columns(rows)
            typed_records = rows.reindex(columns=columns).astype("str").to_dict("records")
            records = [
                json.loads(raw) if isinstance(raw, str) else record
                for raw, record in zip(rows[RAW], typed_records, strict=True)
            ]
            failures = rows.index.to_series().map(reasons.get).astype("str")
            row_reasons = rows[PARSE_ERROR].fillna(failures)
            metadata = pd.DataFrame({"file": rows[FILE], "row": rows[LINE], "reason": row_reasons})
            cells = pd.DataFrame(records, rows.index, columns, "str")
            writer.write(pd.concat([metadata, cells], axis=1))
