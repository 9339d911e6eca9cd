"""Finds groups of outlying rows that recur too often to be treated as anomalies without labels."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.cluster import DBSCAN
from sklearn.neighbors import NearestNeighbors

from oddmill.inference.features import FeatureTransformer
from oddmill.io.files import hash_bytes
from oddmill.training.calibration_outliers import MIN_PATTERN_ROWS
from oddmill.training.report import RecurringPattern
from oddmill.training.splits import Sample

_MIN_PATTERN_SHARE = 0.01
_MIN_OUTLYING_SHARE = 0.8
_MIN_CLUSTER_RADII = 2.0
_MIN_CLUSTER_LABELS = 3
_MAX_REFERENCE_ROWS = 2_000
_MAX_EXAMPLES = 200
_NEIGHBOR_COUNT = 5


@dataclass(frozen=True)
class RowGroup:
    """A group of outlying training rows.

    Attributes:
        is_member: A mask of the training rows.
        columns: The indices of the matrix columns that distinguish the group.
        is_anomalous: Whether it is a cluster around labelled anomalies, and thus not a pattern.
    """

    is_member: np.ndarray
    columns: list[int]
    is_anomalous: bool = False


def find_recurring_groups(
    x: np.ndarray, is_suspected: np.ndarray, is_anomaly: np.ndarray
) -> list[RowGroup]:
    """Find groups of suspected rows that one exact value identifies, or that form a dense cluster.

    Args:
        x: The feature matrix of the training rows, of shape (n, d).
        is_suspected: Which rows would be excluded from training as likely anomalies.
        is_anomaly: Which rows are labelled as anomalies.

    Returns:
        Disjoint groups of at least 1% of the rows each.
    """
    min_rows = max(MIN_PATTERN_ROWS, _MIN_PATTERN_SHARE * len(x))
    reference_indices = np.flatnonzero(~is_suspected & ~is_anomaly)
    if is_suspected.sum() < min_rows:
        return []
    scaled = (x - x[reference_indices].mean(0)) / x.std(0).clip(1e-12)
    reference = scaled[reference_indices[:: len(reference_indices) // _MAX_REFERENCE_ROWS + 1]]
    search = NearestNeighbors(n_neighbors=_NEIGHBOR_COUNT, algorithm="brute").fit(reference)
    radius = float(np.quantile(search.kneighbors()[0].mean(1), 0.99)) + 1e-2
    distances = np.zeros(len(x))
    is_candidate = is_suspected | is_anomaly
    distances[is_candidate] = search.kneighbors(scaled[is_candidate])[0].mean(1)
    is_outlying = is_suspected & (distances > radius)

    groups = []
    for column, values in enumerate(x.T):
        distinct, counts = np.unique(values[is_outlying], return_counts=True)
        for value in distinct[counts >= _MIN_OUTLYING_SHARE * min_rows]:
            has_value = values == value
            is_large = has_value.sum() >= min_rows and not is_anomaly[has_value].any()
            if is_large and is_outlying[has_value].mean() >= _MIN_OUTLYING_SHARE:
                groups.append(RowGroup(has_value & is_suspected, [column]))
                is_outlying &= ~has_value
    if is_outlying.sum() >= min_rows:
        indices = np.flatnonzero(is_outlying | (is_anomaly & (distances > radius)))
        clusters = DBSCAN(1.5 * radius, min_samples=_NEIGHBOR_COUNT).fit_predict(scaled[indices])
        for cluster in range(clusters.max() + 1):
            members = indices[clusters == cluster]
            # The tail of a continuous distribution is also dense, but adjoins the other rows.
            is_separate = np.median(distances[members]) > _MIN_CLUSTER_RADII * radius
            label_count = int(is_anomaly[members].sum())
            is_anomalous = label_count >= _MIN_CLUSTER_LABELS
            if len(members) >= min_rows and is_separate and (is_anomalous or not label_count):
                offsets = np.abs(np.median(scaled[members], axis=0))
                columns = np.argsort(-offsets)[: min((offsets >= offsets.max() / 2).sum(), 3)]
                is_member = np.isin(np.arange(len(x)), members) & is_suspected
                groups.append(RowGroup(is_member, columns.tolist(), is_anomalous))
    return groups


def describe_pattern(
    group: RowGroup, rows: Sample, features: FeatureTransformer
) -> RecurringPattern:
    """Summarize a group of the training `rows` for the user, with examples that can be labelled."""
    frame = rows.feature_batch.take(group.is_member).to_frame()
    names = dict.fromkeys(
        filter(None, (features.source_columns[column] for column in group.columns))
    )
    examples = np.sort(rows.sample_hashes[group.is_member])[:_MAX_EXAMPLES]
    return RecurringPattern(
        id=hash_bytes(examples.tobytes())[:6],
        share=float(group.is_member.mean()),
        description=", ".join(_describe_column(frame[name]) for name in names) or "a missing value",
        example_hashes=list(map(str, examples)),
    )


def _describe_column(values: pd.Series) -> str:
    if pd.api.types.is_float_dtype(values) and values.nunique(dropna=False) > 1:
        return f"{values.name} about {values.median():.4g}"
    mode = values.mode(dropna=False).iloc[0]
    if pd.isna(mode):
        return f"{values.name} is missing"
    text = f"{mode:g}" if isinstance(mode, float) else mode
    return f"{values.name} is {text}"
