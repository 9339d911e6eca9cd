"""Infers whether the rows of a table are a time series."""

from contextlib import suppress

import numpy as np
import pandas as pd

from oddmill.dataset.rows import PARSE_ERROR, build_stream, parse_typed_rows
from oddmill.errors import DataError
from oddmill.inference.schema import Schema
from oddmill.inference.windows import detect_autocorrelation
from oddmill.io.table import Table

_MAX_SAMPLE_ROWS = 200_000
_MAX_DUPLICATE_TIME_FRACTION = 0.3


def infer_ordering(tables: list[Table], schema: Schema) -> tuple[bool, str]:
    """Return whether row order matters in `tables`, and why. `schema` treats them as ordered."""
    frames: list[pd.DataFrame] = []
    for table in tables:
        if sum(map(len, frames)) < _MAX_SAMPLE_ROWS:
            # An unreadable file is reported when the contract is inferred.
            with suppress(DataError):
                frames.append(parse_typed_rows(table, schema))
    rows = pd.concat(frames or [pd.DataFrame({PARSE_ERROR: []})], ignore_index=True)
    rows = rows[rows[PARSE_ERROR].isna()]
    if len(rows) < schema.traits.min_rows:
        return False, f"a sequence needs at least {schema.traits.min_rows} rows"
    stream = build_stream(rows, schema)
    positions = pd.DataFrame({"time": stream.times, "series": stream.series_ids})
    if positions.duplicated().mean() > _MAX_DUPLICATE_TIME_FRACTION:
        hint = "" if schema.series else "; if they are of several sensors or tracks, name `series`"
        return False, f"many rows share their time{hint}"
    names = schema.model_input_schema.numeric_columns
    columns = dict(zip(names, np.transpose(stream.values.numeric_values), strict=False))
    return detect_autocorrelation(stream.times, stream.series_ids, columns)
