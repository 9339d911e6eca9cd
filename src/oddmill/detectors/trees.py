"""Extra Trees (Geurts et al. 2006) that separate known anomalies from the other rows."""

import math

import numpy as np
import sklearn
import torch
from sklearn.tree import ExtraTreeRegressor
from torch import Tensor, nn

from oddmill.detectors.base import Detector
from oddmill.detectors.forest import Forest
from oddmill.encoders.estimator import run_in_chunks


class LabelledTrees(Detector):
    """Each tree is fitted to the anomalies and a small sample of the other rows.

    That balances the classes, and keeps most unlabelled anomalies out of most trees.
    """

    needs_labels = True
    min_spread = 0.5

    def __init__(self, trees: int = 100, sample: int = 200, seed: int = 0) -> None:
        self.trees = trees
        self.sample = sample
        self.seed = seed

    def estimate_cost(self, row_count: int, width: int) -> float:
        return self.trees * (1e-3 + width * 2e-6)

    def build(self, x: Tensor, anomalies: Tensor) -> nn.Module:
        rng = np.random.default_rng(self.seed)
        split_rng = np.random.RandomState(self.seed)
        anomaly_count = min(len(anomalies), 5 * self.sample)
        normal_count = min(max(self.sample, 2 * anomaly_count), math.ceil(len(x) * 2 / 3))
        targets = np.repeat([0.0, 1.0], [normal_count, anomaly_count])
        trees = []
        with sklearn.config_context(skip_parameter_validation=True):
            for _ in range(self.trees):
                samples = [
                    rows.numpy()[rng.choice(len(rows), count, replace=False)]
                    for rows, count in ((x, normal_count), (anomalies, anomaly_count))
                ]
                tree = ExtraTreeRegressor(max_features="sqrt", random_state=split_rng)
                trees.append(tree.fit(np.concatenate(samples), targets, check_input=False).tree_)
        return nn.Sequential(Forest(trees, [tree.value[:, 0, 0] for tree in trees]), _LogOdds())

    def compute_votes(self, x: np.ndarray) -> np.ndarray:
        """Return the fraction of the trees that classify each row of `x` as an anomaly."""
        forest = self.within_range_.core[0]  # type: ignore[index]
        return run_in_chunks(
            nn.Sequential(self.within_range_.scaler, forest), torch.from_numpy(x)
        ).numpy()


class _LogOdds(nn.Module):
    def forward(self, votes: Tensor) -> Tensor:
        return ((votes + 0.02) / (1.02 - votes)).log()
