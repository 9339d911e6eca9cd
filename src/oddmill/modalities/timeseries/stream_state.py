"""The state of a stream, which the client stores: the last rows of each series, as JSON."""

from typing import Any

import numpy as np

from oddmill.errors import DataError, StaleStateError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.inference.streams import get_times

type StreamState = dict[str, Any]


def serialize_state(rows: FeatureBatch, scorer: Scorer) -> StreamState:
    """Return a state that contains `rows`, with None for NaN, and is valid only for `scorer`."""
    columns = {
        name: [cell if cell == cell else None for cell in column.tolist()]
        for name, column in rows.get_columns().items()
    }
    return {"model_version": scorer.version, "scorer": scorer.digest, "rows": columns}


def deserialize_state(state: Any, scorer: Scorer) -> FeatureBatch:
    """Validate an untrusted `state`, and return its rows.

    Raises:
        StaleStateError: Another scorer created the state.
        DataError: The state is malformed.
    """
    malformed_error = DataError(
        "the stream state is malformed; pass the state of the previous response unchanged",
        code="invalid_stream_state",
    )
    if not isinstance(state, dict) or not {"scorer", "rows"} <= state.keys():
        raise malformed_error
    if state["scorer"] != scorer.digest:
        model = "this scorer" if scorer.version is None else f"version {scorer.version}"
        raise StaleStateError(
            f"the stream state was not created by {model}; omit the state, and optionally prepend"
            " the last rows of the stream to the new rows"
        )
    schema = scorer.manifest.table
    columns: dict[str, np.ndarray] = {}
    try:
        for name, column_type in schema.features.items():
            cells = state["rows"][name]
            allowed_types = (str,) if column_type == "category" else (int, float)
            if not all(cell is None or type(cell) in allowed_types for cell in cells):
                raise malformed_error
            columns[name] = np.array(cells, object if column_type == "category" else float)
        [(row_count,)] = {column.shape for column in columns.values()}
    except KeyError, TypeError, ValueError, OverflowError:
        raise malformed_error from None
    numbers = np.array([columns.pop(name) for name in schema.numeric_columns])
    rows = FeatureBatch(schema, numbers.reshape(len(numbers), row_count).T, columns, {})
    if np.isinf(rows.numeric_values).any() or not np.isfinite(get_times(rows)).all():
        raise malformed_error
    return rows
