"""Synthetic anomalies, which replace labels in evaluation."""

from dataclasses import dataclass

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch


@dataclass(frozen=True)
class SyntheticAnomalies:
    """Synthetic rows, with the family of each and the index of the row that it derives from."""

    feature_batch: FeatureBatch
    families: np.ndarray
    source_indices: np.ndarray
