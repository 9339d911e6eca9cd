"""The nearest-neighbour graph that the explanations of a table use."""

import numpy as np
import torch
from torch import Tensor, nn

from oddmill.encoders.scaling import Standardizer
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.features import FeatureTransformer
from oddmill.modalities.tabular.explanation import encode_columns
from oddmill.training.onnx_export import export_to_onnx

_MAX_STORED_ROWS = 2_048
_MAX_STORED_CELLS = 500_000


def export_neighbors_graph(batch: FeatureBatch, features: FeatureTransformer) -> bytes:
    """Return an ONNX graph that searches a sample of the normal rows in `batch`."""
    max_rows = min(_MAX_STORED_ROWS, _MAX_STORED_CELLS // len(features.source_columns))
    sample = batch.take(np.random.default_rng(0).permutation(len(batch))[:max_rows])
    x = torch.from_numpy(features.transform(sample))
    search = _NeighborSearch(x, torch.from_numpy(encode_columns(sample, features))).eval()
    column = torch.zeros(len(x[:3]), dtype=torch.int64)
    return export_to_onnx(search, "peers", x=x[:3], used=torch.ones_like(x[:3]), column=column)


class _NeighborSearch(nn.Module):
    """Finds the stored rows that are nearest in the matrix columns of `column_mask`.

    For each row it returns their values in the table column with index `column`, followed by the
    row's squared residual from their mean in each matrix column.
    """

    rows: Tensor
    cells: Tensor

    def __init__(self, x: Tensor, cells: Tensor) -> None:
        super().__init__()
        self.standardise = Standardizer(x.shape[1]).fit(x)
        self.standardise.gain[self.standardise.gain == 0] = 1
        self.row_count = len(x)
        self.k = min(15, max(len(x) // 6, 3))
        self.register_buffer("rows", self.standardise(x))
        self.register_buffer("cells", cells.T.flatten())

    def forward(self, x: Tensor, column_mask: Tensor, column: Tensor) -> Tensor:
        standardized = self.standardise(x)
        # Clamped, so that one extreme value does not determine the neighbours.
        distances = (
            column_mask @ self.rows.square().T
            - 2 * (standardized.clamp(-4, 4) * column_mask) @ self.rows.T
        )
        indices = distances.topk(self.k, largest=False).indices
        residuals = (standardized - self.rows[indices].mean(1)).square()
        return torch.cat(
            [self.cells[column[:, None] * self.row_count + indices], residuals.double()], 1
        )
