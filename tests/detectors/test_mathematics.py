"""Each loss and distance, compared with a naive or independent implementation."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal, spearmanr
from sklearn import covariance, decomposition, ensemble, mixture

from oddmill.detectors.dagmm import RIDGE, compute_dagmm_loss
from oddmill.detectors.gmm import GaussianMixture
from oddmill.detectors.icl import compute_row_losses, compute_window_losses
from oddmill.detectors.isolation_forest import IsolationForest
from oddmill.detectors.mahalanobis import ShrunkMahalanobis
from oddmill.detectors.masked import MaskedNetwork
from oddmill.detectors.reconstruction import Reconstruction
from oddmill.detectors.search import KNeighborsSearch
from oddmill.detectors.whitening import Mahalanobis
from oddmill.encoders.base import compute_effective_rank
from oddmill.encoders.infonce import compute_info_nce_loss, compute_vicreg_penalty
from oddmill.encoders.occl import compute_occl_loss


def make_random_tensor(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def compute_cross_entropy(similarities, temperature):
    weights = [math.exp(float(s) / temperature) for s in similarities]
    return -math.log(weights[0] / sum(weights))


def test_info_nce():
    a = make_random_tensor(6, 4)
    b = make_random_tensor(6, 4, seed=1)
    cosines = 1 - cdist(a, b, "cosine")
    expected = np.mean([compute_cross_entropy(np.roll(cosines[i], -i), 0.2) for i in range(6)])
    assert compute_info_nce_loss(a, b, 0.2).item() == pytest.approx(expected)
    assert compute_info_nce_loss(torch.ones(8, 3), torch.ones(8, 3), 0.2).item() == pytest.approx(
        math.log(8)
    )


def test_vicreg_penalty():
    z = 0.7 * make_random_tensor(20, 3)
    covariance_matrix = np.cov(z.T)
    variance_term = np.mean(
        [max(0, 1 - math.sqrt(covariance_matrix[j, j] + 1e-4)) for j in range(3)]
    )
    covariance_term = (
        sum(covariance_matrix[i, j] ** 2 for i in range(3) for j in range(3) if i != j) / 3
    )
    assert 25 * compute_vicreg_penalty(z).item() == pytest.approx(
        25 * variance_term + covariance_term
    )


def test_occl():
    embeddings = 2 * make_random_tensor(8, 3)
    centre = make_random_tensor(3, seed=1)
    is_normal = torch.arange(8) < 4
    distances = [math.dist(row, centre) for row in embeddings]
    expected = np.mean(
        [
            d**2 / 2 if y else max(0, 3 - d) ** 2 / 2
            for d, y in zip(distances, is_normal, strict=True)
        ]
    )
    assert compute_occl_loss(embeddings, centre, is_normal, 3).item() == pytest.approx(expected)


def test_icl_losses_with_window_and_row_negatives():
    complements = make_random_tensor(2, 4, 3, 5)
    windows = make_random_tensor(2, 4, 3, 5, seed=1)
    negatives = make_random_tensor(2, 4, 6, 5, seed=2)
    window_losses = compute_window_losses(complements, windows, 0.5)
    row_losses = compute_row_losses(complements, windows, negatives, 0.5)
    for p, j, n in np.ndindex(2, 4, 3):
        complement = complements[p, j, n]
        window_similarities = [complement @ windows[p, (j + i) % 4, n] for i in range(4)]
        row_similarities = [
            complement @ windows[p, j, n],
            *(complement @ negative for negative in negatives[p, j]),
        ]
        assert window_losses[p, n, j].item() == pytest.approx(
            compute_cross_entropy(window_similarities, 0.5)
        )
        assert row_losses[p, n, j].item() == pytest.approx(
            compute_cross_entropy(row_similarities, 0.5)
        )


def test_dagmm():
    x = make_random_tensor(30, 4)
    reconstruction = make_random_tensor(30, 4, seed=1)
    z = make_random_tensor(30, 3, seed=2)
    gamma = make_random_tensor(30, 2, seed=3).softmax(1)
    density = 0
    singularity_penalty = 0
    for memberships in gamma.T.numpy():
        component_covariance = np.cov(z.T, aweights=memberships, bias=True) + RIDGE * np.eye(3)
        density += memberships.mean() * multivariate_normal(
            np.average(z, 0, memberships), component_covariance
        ).pdf(z)
        singularity_penalty += (1 / np.diag(component_covariance)).sum()
    expected = (
        ((x - reconstruction) ** 2).sum().item() / 30
        - 0.1 * np.log(density).mean()
        + 0.005 * singularity_penalty
    )
    assert compute_dagmm_loss(x, reconstruction, z, gamma).item() == pytest.approx(
        expected, rel=1e-5
    )


@torch.no_grad()
def test_masked_prediction_is_independent_of_the_masked_value():
    network = MaskedNetwork(11, 4, 16)
    x = 2 * make_random_tensor(5, 11).float()
    predicted = x - network.compute_residuals(x)
    for column in range(11):
        changed = x.clone()
        changed[:, column] += 5
        prediction_change = (changed - network.compute_residuals(changed) - predicted).abs().amax(0)
        assert prediction_change[column] < 1e-5 < prediction_change.max()
    residuals = (x - predicted).abs().numpy()
    expected = np.where(residuals < 1, residuals**2 / 2, residuals - 0.5).mean()
    assert network.loss(x).item() == pytest.approx(expected, rel=1e-5)


def make_correlated_rows(row_count, seed=0):
    x = (
        make_random_tensor(row_count, 2, seed=seed) @ make_random_tensor(2, 6, seed=99)
        + 0.3 * make_random_tensor(row_count, 6, seed=seed + 50)
    ).numpy()
    return (x - x.mean(0)) / x.std(0)


def test_a_linear_autoencoder_has_the_error_of_pca():
    x = make_correlated_rows(2_000)
    pca = decomposition.PCA(2).fit(x)
    expected = ((pca.inverse_transform(pca.transform(x)) - x) ** 2).mean(1)
    detector = Reconstruction(size=2, hidden=0, steps=800, batch_size=512, learning_rate=0.02).fit(
        x
    )
    errors = detector.within_range_.core.network.compute_reconstruction_error(
        torch.tensor(x, dtype=torch.float32)
    ).numpy()
    assert errors.mean() == pytest.approx(expected.mean(), rel=0.01)
    assert np.corrcoef(errors, expected)[0, 1] > 0.995


@pytest.mark.parametrize(
    ("detector", "fit_reference", "min_correlation"),
    [
        (ShrunkMahalanobis(), lambda x: covariance.LedoitWolf().fit(x).mahalanobis, 0.9999),
        (
            GaussianMixture(1),
            lambda x: lambda y: -mixture.GaussianMixture(reg_covar=0.01).fit(x).score_samples(y),
            0.9999,
        ),
        (
            IsolationForest(400),
            lambda x: (
                lambda y: (
                    -ensemble.IsolationForest(n_estimators=400, random_state=0)
                    .fit(x)
                    .score_samples(y)
                )
            ),
            0.98,
        ),
    ],
    ids=["mahalanobis", "gmm", "iforest"],
)
def test_ranking_matches_scikit_learn(detector, fit_reference, min_correlation):
    x = make_correlated_rows(1_000)
    queries = make_correlated_rows(300, seed=1)
    assert (
        spearmanr(detector.fit(x).anomaly_score(queries), fit_reference(x)(queries)).statistic
        > min_correlation
    )


@given(st.integers(3, 1_500), st.integers(2, 9), st.integers(1, 10))
def test_exact_search_matches_brute_force_and_excludes_the_query(row_count, width, k):
    stored = make_random_tensor(row_count, width, seed=row_count).float()
    queries = make_random_tensor(7, width, seed=row_count + 1).float()
    search = KNeighborsSearch(stored, k)
    nearest = np.sort(cdist(torch.cat([queries, stored[:3]]), stored))
    np.testing.assert_allclose(search(queries)[0], nearest[:7, : search.k], atol=5e-3)
    np.testing.assert_allclose(search(stored[:3])[0], nearest[7:, 1 : search.k + 1], atol=5e-3)


@given(st.integers(3, 1_500), st.integers(2, 9))
def test_sharded_search_finds_the_nearest_row_and_low_rank_neighbors(row_count, width):
    stored = make_random_tensor(row_count, width, seed=row_count).float()
    queries = make_random_tensor(20, width, seed=row_count + 1).float()
    distances, indices = KNeighborsSearch(stored, 10, exact=False)(queries)
    exact_distances = cdist(queries, stored)
    np.testing.assert_allclose(
        distances, np.take_along_axis(exact_distances, indices.numpy(), 1), atol=1e-5
    )
    np.testing.assert_allclose(distances[:, 0], exact_distances.min(1), atol=5e-3)
    assert (exact_distances < distances[:, -1:].numpy()).sum(1).mean() < 20


def test_leave_one_out_distance_approximates_a_refit():
    x = make_random_tensor(200, 40).float()
    full_fit = Mahalanobis(x, 1e-6)
    expected = [
        Mahalanobis(torch.cat([x[:i], x[i + 1 :]]), 1e-6)(x[i : i + 1]).item() for i in range(5)
    ]
    np.testing.assert_allclose(full_fit.compute_leave_one_out(full_fit(x[:5])), expected, rtol=0.02)


def test_effective_rank_equals_subspace_dimension():
    assert compute_effective_rank(
        make_random_tensor(5_000, 3) @ torch.eye(3, 8, dtype=torch.float64)
    ) == pytest.approx(3, abs=0.01)
    assert compute_effective_rank(make_random_tensor(100, 1).expand(-1, 8)) == pytest.approx(
        1, abs=0.01
    )
