"""Splits, synthetic anomalies, metrics and model selection."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from oddmill.dataset.config_inference import infer_config
from oddmill.dataset.ingestion import ingest_in_memory
from oddmill.dataset.rows import Split
from oddmill.io.table import Table
from oddmill.modalities.tabular.synthetic_anomalies import make_synthetic_anomalies
from oddmill.training.leaderboard import rank_candidates
from oddmill.training.metrics import ClassScores, bootstrap_auroc_difference, compute_auroc
from oddmill.training.model_search import ModelSearch, Trial
from support import make_clip_table

score_arrays = st.lists(st.integers(0, 6), min_size=1, max_size=30).map(np.array)


def make_search(frame, **data):
    table = Table("t", frame)
    settings = infer_config([table], {"data": data})[0]
    return ModelSearch(ingest_in_memory(table, settings.data_schema, 0), settings)


@given(score_arrays, score_arrays)
def test_auroc_matches_scikit_learn(normal, anomalous):
    labels = np.repeat([0, 1], [len(normal), len(anomalous)])
    assert compute_auroc(ClassScores(normal, anomalous)) == pytest.approx(
        roc_auc_score(labels, np.concatenate([normal, anomalous]))
    )


def test_bootstrap_interval_has_nominal_coverage_with_grouped_duplicates():
    rng = np.random.default_rng(0)
    miss_count = 0
    groups = ClassScores(np.repeat(np.arange(60), 5), np.repeat(np.arange(60, 90), 5))
    for seed in range(100):
        first, second = (
            ClassScores(rng.normal(size=60).repeat(5), rng.normal(1, size=30).repeat(5))
            for _ in range(2)
        )
        difference = bootstrap_auroc_difference(first, second, groups, 0.95, seed)
        miss_count += not difference.low < 0 < difference.high
    assert 3 <= miss_count <= 18


@pytest.mark.parametrize("row_count", [400, 5_000])
@pytest.mark.parametrize("anomaly_count", [0, 10, 200])
def test_training_and_held_out_groups_are_disjoint(row_count, anomaly_count):
    frame = make_clip_table(row_count).assign(
        camera=np.arange(row_count) // 4,
        kind=np.where(np.arange(row_count) < anomaly_count, "1", None),
    )
    search = make_search(frame, group="camera", label="kind")
    sample = search.sample
    plan = search.split_plan
    rare_anomaly_keys = set(sample.keys[sample.is_anomalous]) if anomaly_count <= 10 else set()
    for train_indices, held_out_indices in plan.folds:
        assert (
            set(sample.keys[train_indices]) & set(sample.keys[held_out_indices])
            <= rare_anomaly_keys
        )
    if plan.calibration_indices is not None:
        assert not set(plan.calibration_indices) & set(plan.final_train_indices)
        assert not sample.is_anomalous[plan.calibration_indices].any()
    assert set(
        plan.final_train_indices[sample.splits[plan.final_train_indices] == Split.GATE]
    ) == set(plan.reassigned_to_train)
    assert (
        anomaly_count > 10 or sample.is_anomalous[plan.final_train_indices].sum() == anomaly_count
    )


def test_synthetic_anomalies_differ_from_sources_and_gate_has_an_extra_family():
    batch = make_search(
        make_clip_table(300).assign(site=["a", "b", "c"] * 100)
    ).sample.feature_batch
    original = batch.to_frame()
    selection = make_synthetic_anomalies(batch, 50, 0)
    gate = make_synthetic_anomalies(batch, 50, 0, for_gate=True)
    assert set(gate.families) - set(selection.families) == {"mirror"}
    assert len(set(gate.families)) == 6
    assert (
        (gate.feature_batch.to_frame() != batch.take(gate.source_indices).to_frame())
        .any(axis=1)
        .all()
    )
    assert (gate.feature_batch.to_frame()["blobs"][gate.families != "extreme"] % 1 == 0).all()
    pd.testing.assert_frame_equal(batch.to_frame(), original)


@pytest.mark.parametrize(("alternative_shift", "winner"), [(1.1, "default"), (3.0, "knn")])
def test_alternative_wins_only_if_significantly_better(alternative_shift, winner):
    search = make_search(make_clip_table(500))
    rng = np.random.default_rng(0)
    normal_scores = rng.normal(size=500)
    synthetic_scores = rng.normal(
        size=sum(len(fold.source_indices) for fold in search.synthetic_anomalies)
    )
    leaderboard = rank_candidates(
        search,
        {
            "default": Trial(normal_scores, synthetic_scores + 1),
            "knn": Trial(normal_scores, synthetic_scores + alternative_shift),
        },
        {},
    )
    assert (leaderboard.standings[0].name, leaderboard.winner) == ("knn", winner)
