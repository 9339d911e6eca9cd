import numpy as np
import pytest
import torch

from oddmill.encoders.base import compute_effective_rank
from oddmill.monitoring.embedding import compute_pca_projection


def test_effective_rank_equals_the_one_that_encoders_report():
    embeddings = np.random.default_rng(0).normal(size=(200, 5)) * [5, 3, 1, 0.1, 0]
    projection = compute_pca_projection(embeddings)
    expected_rank = compute_effective_rank(torch.from_numpy(embeddings))
    assert projection.effective_rank == pytest.approx(expected_rank)
    variance_ratio = projection.points.var(axis=0).sum() / embeddings.var(axis=0).sum()
    assert projection.explained_variance_ratio == pytest.approx(variance_ratio)
    assert compute_pca_projection(np.ones((3, 1))).points.tolist() == [[0, 0]] * 3
