"""scikit-learn trees as a torch module that exports to ONNX's TreeEnsembleRegressor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Forest(nn.Module):
    """(n, d) -> (n,): the mean over trees of the value at each row's leaf."""

    def __init__(self, trees: Sequence[Any], values: Sequence[np.ndarray]) -> None:
        """`trees` are fitted `tree_` attributes. `values` has one number per node of each."""
        super().__init__()
        self.trees = list(trees)
        self.values = [value / len(trees) for value in values]

    def forward(self, x: Tensor) -> Tensor:
        return _LeafSum.apply(x, _OpaqueForest(self))[:, 0]


class _OpaqueForest:
    """Hides the forest from the tracer, which would inspect an `nn.Module` argument."""

    def __init__(self, forest: Forest) -> None:
        self.trees = forest.trees
        self.values = forest.values


class _LeafSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forest: _OpaqueForest) -> Tensor:
        rows = np.ascontiguousarray(x.detach().numpy())
        pairs = zip(forest.trees, forest.values, strict=True)
        total = np.sum([value[tree.apply(rows)] for tree, value in pairs], axis=0)
        return torch.from_numpy(total.astype(np.float32)[:, None])

    @staticmethod
    def symbolic(graph: Any, x: Any, forest: _OpaqueForest) -> Any:
        def concatenate_field(field: str) -> np.ndarray:
            return np.concatenate([getattr(tree, field) for tree in forest.trees])

        node_counts = [tree.node_count for tree in forest.trees]
        tree_ids = np.repeat(np.arange(len(node_counts)), node_counts)
        node_ids = np.concatenate([np.arange(size) for size in node_counts])
        is_leaf = concatenate_field("children_left") < 0
        # scikit-learn compares in float64, so a threshold must not round up to float32.
        exact_thresholds = concatenate_field("threshold")
        thresholds = exact_thresholds.astype(np.float32)
        thresholds = np.where(
            thresholds > exact_thresholds, np.nextafter(thresholds, np.float32(-np.inf)), thresholds
        )
        total = graph.op(
            "ai.onnx.ml::TreeEnsembleRegressor",
            x,
            n_targets_i=1,
            nodes_treeids_i=tree_ids.tolist(),
            nodes_nodeids_i=node_ids.tolist(),
            nodes_featureids_i=concatenate_field("feature").clip(0).tolist(),
            nodes_values_f=thresholds.tolist(),
            nodes_modes_s=np.where(is_leaf, "LEAF", "BRANCH_LEQ").tolist(),
            nodes_truenodeids_i=concatenate_field("children_left").clip(0).tolist(),
            nodes_falsenodeids_i=concatenate_field("children_right").clip(0).tolist(),
            target_treeids_i=tree_ids[is_leaf].tolist(),
            target_nodeids_i=node_ids[is_leaf].tolist(),
            target_ids_i=[0] * int(is_leaf.sum()),
            target_weights_f=np.concatenate(forest.values)[is_leaf].tolist(),
        )
        return total.setType(x.type().with_sizes([None, 1]))
