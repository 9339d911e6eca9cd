"""The order in which the review queue selects predictions."""

import numpy as np
from scipy.stats import rankdata

from oddmill.labeling.annotations import Annotation
from oddmill.labeling.queue import ReviewQueue


def simulate_review(scores, embeddings, is_anomalous, max_items):
    """Annotate each selected row correctly, and return the rows and their selection reasons."""
    p_values = rankdata(-scores) / len(scores)
    results = np.column_stack([scores, p_values, p_values <= 0.01])
    display_names = dict.fromkeys(map(str, range(len(scores))))
    queue = ReviewQueue(
        display_names, results, lambda rows: None if embeddings is None else embeddings[rows]
    )
    annotations = {}
    selections = []
    while len(selections) < max_items and (
        item := queue.select_next_item(annotations, len(selections))
    ):
        row = int(item.prediction_id)
        annotations.pop(item.prediction_id, None)
        label = "anomalous" if is_anomalous[row] else "normal"
        annotations[item.prediction_id] = Annotation(
            item.prediction_id, label, item.selection_reason, "test"
        )
        selections.append((row, item.selection_reason))
    return selections


def filter_rows(selections, selection_reason):
    return [row for row, reason in selections if reason == selection_reason]


def test_round_mixes_top_uncertain_and_random_rows():
    selections = simulate_review(-np.arange(10_000.0), None, np.zeros(10_000), 20)
    assert filter_rows(selections, "top") == list(range(16))
    assert sorted(filter_rows(selections, "uncertain")) == [99, 100]
    assert len(filter_rows(selections, "random")) == 2


def test_random_sample_is_independent_of_scores_and_annotations():
    rng = np.random.default_rng(0)
    samples = []
    for _ in range(2):
        selections = simulate_review(
            rng.normal(size=300), rng.normal(size=(300, 3)), rng.random(300) < 0.2, 200
        )
        samples.append(filter_rows(selections, "random"))
    assert samples[0] == samples[1]
    assert len(set(samples[0])) == 20


def test_annotations_deprioritize_a_cluster_of_false_alarms():
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(2_000, 4))
    scores = rng.normal(size=2_000)
    is_anomalous = np.zeros(2_000)
    embeddings[:40] += 8
    scores[:40] += 20
    embeddings[40:70] -= 8
    scores[40:70] += 10
    is_anomalous[40:70] = 1

    def count_selected_anomalies(embeddings):
        selections = simulate_review(scores, embeddings, is_anomalous, 20)
        return sum(is_anomalous[row] for row, _ in selections)

    assert count_selected_anomalies(None) <= 2
    assert count_selected_anomalies(embeddings) >= 10


def test_deprioritized_top_alarm_is_still_selected_within_the_round():
    embeddings = np.random.default_rng(0).normal(size=(2_000, 4))
    embeddings[1] = embeddings[0]
    selections = simulate_review(-np.arange(2_000.0), embeddings, np.zeros(2_000), 20)
    assert [row for row, _ in selections].index(1) == 10


def test_short_queue_is_exhausted():
    selections = simulate_review(np.arange(12.0), np.zeros((12, 2)), np.zeros(12), 100)
    assert {row for row, _ in selections} == set(range(12))
    assert len(selections) <= 13
