"""Samples contiguous segments of a long time series, so that rows keep their windows."""

import numpy as np
import pandas as pd

from oddmill.dataset.batch_rows import ChunkReader
from oddmill.dataset.rows import (
    BATCH_INDEX,
    FILE,
    LABEL,
    build_stream,
    get_anomaly_types,
    hash_rows,
)
from oddmill.inference.schema import Schema
from oddmill.inference.streams import get_ordering_schema

# Only one row in 66 is so close to the start of its segment that its window is truncated.
_SEGMENT_STEPS = 2_048
_MAX_ATTEMPTS = 4


def sample_contiguous_segments(chunks: ChunkReader, schema: Schema, max_rows: int) -> pd.DataFrame:
    """Return approximately `max_rows` rows of `chunks`, in whole segments.

    Up to a quarter is reserved for labelled anomalies, and a quarter for the newest batch.
    """
    ordering_schema = get_ordering_schema(schema)
    columns = [*ordering_schema.features, FILE, LABEL, *filter(None, [schema.label])]

    def compute_segment_ids(rows: pd.DataFrame) -> np.ndarray:
        series = rows.reindex(columns=[schema.series]).iloc[:, 0] if schema.series else ""
        periods = np.nan_to_num(build_stream(rows, ordering_schema).times // duration)
        return hash_rows(pd.DataFrame({"series": series, "when": periods}), ["series", "when"])

    duration = _SEGMENT_STEPS * build_stream(next(chunks(columns)), ordering_schema).step
    # Unordered rows, or many rows per timestamp, make the first estimate too long.
    for attempt in range(_MAX_ATTEMPTS):
        counts = pd.concat(
            _count_rows(rows, compute_segment_ids(rows), schema) for rows in chunks(columns)
        )
        sizes = counts.groupby("segment")["size"].sum()
        if sizes.max() <= max(max_rows // 16, 2 * _SEGMENT_STEPS) or attempt == _MAX_ATTEMPTS - 1:
            break
        duration *= _SEGMENT_STEPS / sizes.max()

    anomalous = counts[counts["type"] != ""].drop_duplicates(["segment", "type"])
    anomalous = anomalous.sort_values("segment")
    # Each anomaly type gets one segment before any gets a second.
    anomalous = anomalous.iloc[anomalous.groupby("type").cumcount().argsort(kind="stable")]
    newest = counts[counts["batch"] == counts["batch"].max()].sort_values("segment")
    selected = sizes.iloc[:0]
    for segment_ids, cumulative_fraction in (
        (anomalous["segment"], 0.25),
        (newest["segment"], 0.5),
        (sizes.index, 1),
    ):
        unselected = pd.Index(segment_ids.unique()).difference(selected.index, sort=False)
        candidates = sizes.loc[unselected]
        row_budget = min(
            cumulative_fraction * max_rows - selected.sum(),
            max_rows / 4 if cumulative_fraction < 1 else max_rows,
        )
        selected = pd.concat([selected, candidates[candidates.cumsum() - candidates < row_budget]])
    sampled_chunks = (
        rows[selected.index.get_indexer(compute_segment_ids(rows)) >= 0] for rows in chunks(None)
    )
    return pd.concat(sampled_chunks, ignore_index=True)


def _count_rows(rows: pd.DataFrame, segment_ids: np.ndarray, schema: Schema) -> pd.DataFrame:
    """Return the row count, as `size`, of each combination of segment, anomaly type and batch."""
    types = pd.Series(get_anomaly_types(rows, schema), dtype="str").fillna("")
    keys = pd.DataFrame(
        {"segment": segment_ids, "type": types, "batch": rows[BATCH_INDEX].to_numpy()}
    )
    return keys.groupby(list(keys), as_index=False).size()
