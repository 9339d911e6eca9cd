"""Embeddings of rows in a scorer's feature space, and their two-dimensional projection."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer


class Projection(NamedTuple):
    """A PCA projection.

    Attributes:
        points: Shape (n, 2).
        explained_variance_ratio: The fraction of the variance that `points` retain.
        spectrum: The singular values in descending order, normalized to a sum of 1.
        effective_rank: The exponential of the entropy of `spectrum`.
    """

    points: np.ndarray
    explained_variance_ratio: float
    spectrum: np.ndarray
    effective_rank: float


def compute_embeddings(scorer: Scorer, values: FeatureBatch) -> np.ndarray:
    """Return one vector per row of `values`. Arcsinh keeps outliers from dominating distances."""
    return np.arcsinh(scorer.compute_embeddings(values))


def compute_pca_projection(vectors: np.ndarray) -> Projection:
    """Project `vectors`, of shape (n, d), onto their first two principal components."""
    centered = vectors - vectors.mean(axis=0)
    left_vectors, singular_values, _ = np.linalg.svd(centered, full_matrices=False)
    points = np.zeros((len(vectors), 2))
    points[:, : len(singular_values)] = left_vectors[:, :2] * singular_values[:2]
    spectrum = singular_values / (singular_values.sum() or 1)
    variance_ratio = (singular_values[:2] ** 2).sum() / ((singular_values**2).sum() or 1)
    return Projection(points, float(variance_ratio), spectrum, float(np.exp(entr(spectrum).sum())))
