"""The scorer's results as DataFrames."""

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

from oddmill.inference.attribution import EXPLANATION_FIELD_NAMES, FeatureAttribution

_OUTPUT_COLUMNS = pd.Index(["score", "p_value", "is_anomaly"])
_FLOAT_COLUMN_INDICES = np.array([0, 1])
_BOOLEAN_COLUMN_INDICES = np.array([2])


def make_results_frame(
    scores: np.ndarray, p_values: np.ndarray, is_anomaly: np.ndarray, index: pd.Index
) -> pd.DataFrame:
    """Return the columns `score`, `p_value` and `is_anomaly`, with `index`.

    The frame is built from blocks, since the usual constructor takes as long as scoring a row.
    """
    blocks = [
        (np.array([scores, p_values]), _FLOAT_COLUMN_INDICES),
        (is_anomaly[None], _BOOLEAN_COLUMN_INDICES),
    ]
    return create_dataframe_from_blocks(blocks, index, _OUTPUT_COLUMNS.view())


def make_attributions_frame(
    attributions: list[FeatureAttribution], index: pd.Index
) -> pd.DataFrame:
    """Return one row per attribution, labelled by `index`, the index of the explained rows."""
    frame = pd.DataFrame(
        [attribution[1:] for attribution in attributions],
        index[[attribution.row for attribution in attributions]],
        EXPLANATION_FIELD_NAMES,
        dtype=object,
    )
    return frame.astype({"column": "str", "contribution": float})
