"""An array that is computed on demand, so that rows can be selected first."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.parallel import map_parallel


@dataclass(frozen=True)
class LazyArray:
    """The result of `compute` on `feature_batch`, evaluated `batch_size` rows at a time.

    Indexing is lazy. Conversion to a NumPy array triggers the computation.
    """

    feature_batch: FeatureBatch
    compute: Callable[[FeatureBatch], np.ndarray]
    batch_size: int

    def __len__(self) -> int:
        return len(self.feature_batch)

    def __getitem__(self, indices: np.ndarray | slice) -> LazyArray:
        return replace(self, feature_batch=self.feature_batch.take(indices))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        first_part = self.compute(self.feature_batch.take(slice(self.batch_size)))
        if len(first_part) == len(self):
            return first_part
        # Preallocated: small results retained between large temporaries would fragment the heap.
        result = np.empty((len(self), *first_part.shape[1:]), first_part.dtype)
        result[: self.batch_size] = first_part
        remaining_slices = [
            slice(start, start + self.batch_size)
            for start in range(self.batch_size, len(self), self.batch_size)
        ]
        parts = map_parallel(
            lambda indices: self.compute(self.feature_batch.take(indices)), remaining_slices
        )
        for indices, part in zip(remaining_slices, parts, strict=True):
            result[indices] = part
        return result
