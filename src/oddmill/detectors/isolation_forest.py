"""Isolation Forest (Liu et al. 2008): random splits isolate anomalies at a lower depth."""

import numpy as np
import sklearn
from sklearn.tree import ExtraTreeRegressor
from torch import Tensor, nn

from oddmill.detectors.base import Detector
from oddmill.detectors.forest import Forest


def compute_expected_depth(row_counts: np.ndarray) -> np.ndarray:
    """Return the mean number of splits that isolate one row, for each of `row_counts`."""
    clipped_counts = np.maximum(row_counts, 3)
    return np.where(
        row_counts > 2,
        2 * (np.log(clipped_counts - 1) + np.euler_gamma - (clipped_counts - 1) / clipped_counts),
        row_counts - 1,
    )


class IsolationForest(Detector):
    """Scores a row by its negated mean depth. Each of the `trees` is grown on `sample` rows."""

    def __init__(self, trees: int = 100, sample: int = 256, seed: int = 0) -> None:
        self.trees = trees
        self.sample = sample
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return self.trees * (5e-4 + width * 5e-7)

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        rows = x.numpy()
        sample_size = min(self.sample, len(x))
        rng = np.random.default_rng(self.seed)
        split_rng = np.random.RandomState(self.seed)
        trees = []
        # scikit-learn's own forest grows the same trees, but spends most of its time validating.
        with sklearn.config_context(skip_parameter_validation=True):
            for _ in range(self.trees):
                tree = ExtraTreeRegressor(
                    max_features=1,
                    max_depth=int(np.ceil(np.log2(sample_size))),
                    random_state=split_rng,
                )
                sample = rows[rng.choice(len(rows), sample_size, replace=False)]
                trees.append(tree.fit(sample, rng.random(sample_size), check_input=False).tree_)
        depths = [
            tree.compute_node_depths() - 1 + compute_expected_depth(tree.n_node_samples)
            for tree in trees
        ]
        return Forest(
            trees, [-depth / compute_expected_depth(np.array(sample_size)) for depth in depths]
        )
