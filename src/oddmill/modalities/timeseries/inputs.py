"""Builds the window tensor of each row."""

from dataclasses import dataclass

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.features import FeatureTransformer


@dataclass(frozen=True)
class WindowInputBuilder:
    """Builds `x`, of shape (n, steps, columns + 1). The last column is the elapsed time."""

    features: FeatureTransformer
    step: float

    def __call__(self, values: FeatureBatch, name: str) -> np.ndarray:
        stream = values.source_refs.stream
        return stream.get_windows(self.step).gather_inputs(
            lambda indices: self.features.transform(
                stream.values.take(indices).drop_ordering_columns()
            ),
            values.source_refs.positions,
        )
