"""The AUROC gain from one round of the review queue, against as many randomly sampled labels.

python benchmarks/review_gain.py ADBENCH_DIRECTORY

On each dirty table, an initial scorer scores its training rows, and those scores fill the queue.
The ground truth replaces the reviewer. A second scorer then trains with the 20 labels, and both
are evaluated on the test set, which is never in the queue.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from tqdm import tqdm

from oddmill.dataset.rows import IS_MODEL_SELECTED, LABEL
from oddmill.inference.scorer import Scorer
from oddmill.labeling.annotations import Annotation
from oddmill.labeling.queue import SELECTION_CYCLE, ReviewQueue
from oddmill.monitoring.embedding import compute_embeddings
from oddmill.training.finalization import train_scorer
from oddmill.training.model_search import ModelSearch
from tables import Problem, iter_problems, prepare_training_rows


def simulate_review_round(scorer: Scorer, problem: Problem) -> dict[int, bool]:
    """Return the index of each reviewed row, and whether the model selected it."""
    values = scorer.parse_inputs(problem.train)
    scores = scorer.score_batch(values)
    queue = ReviewQueue(
        dict.fromkeys(map(str, range(len(scores)))),
        np.column_stack([scores, *scorer.apply_threshold(scores)]),
        lambda rows: compute_embeddings(scorer, values.take(rows)),
    )
    annotations: dict[str, Annotation] = {}
    for step in range(len(SELECTION_CYCLE)):
        item_id, selection_reason, _ = queue.select_next_item(annotations, step)
        annotations[item_id] = Annotation(
            item_id,
            "anomalous" if problem.is_train_anomaly[int(item_id)] else "normal",
            selection_reason,
            "",
        )
    return {
        int(item_id): annotation.selection_reason != "random"
        for item_id, annotation in annotations.items()
    }


def measure_gain(problem: Problem, seed: int, candidates: list[str]) -> dict[str, float]:
    rows, settings = prepare_training_rows(
        problem.train, seed=seed, training={"candidates": candidates}
    )

    def compute_auroc(scorer: Scorer) -> float:
        return 100 * roc_auc_score(problem.is_test_anomaly, scorer.score(problem.test)["score"])

    initial_scorer = train_scorer(ModelSearch(rows, settings))[0]
    random_indices = np.random.default_rng(seed).permutation(len(rows))[: len(SELECTION_CYCLE)]
    top_indices = np.argsort(-initial_scorer.score(problem.train)["score"].to_numpy())[
        : len(SELECTION_CYCLE)
    ]
    metrics = {"no labels": compute_auroc(initial_scorer)}
    for name, selected_rows in {
        "queue": simulate_review_round(initial_scorer, problem),
        "highest": dict.fromkeys(top_indices.tolist(), True),
        "random": dict.fromkeys(random_indices.tolist(), False),
    }.items():
        is_anomaly = pd.Series(problem.is_train_anomaly[list(selected_rows)], list(selected_rows))
        # As at ingest, a normal row of the source counts as unbiased, however it was selected.
        labels = {
            LABEL: is_anomaly.map({True: "anomalous", False: ""}),
            IS_MODEL_SELECTED: is_anomaly & pd.Series(selected_rows),
        }
        retrained_scorer = train_scorer(ModelSearch(rows.assign(**labels), settings))[0]
        metrics |= {
            f"gain, {name}": compute_auroc(retrained_scorer) - metrics["no labels"],
            f"anomalies, {name}": is_anomaly.sum(),
        }
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--rivals", action="store_true", help="also train the alternatives")
    options = parser.parse_args()
    runs = (
        (p, seed) for seed in options.seeds for p in iter_problems(options.directory, "dirty", seed)
    )
    results = pd.DataFrame(
        {
            (problem.name, seed): measure_gain(problem, seed, [] if options.rivals else ["default"])
            for problem, seed in tqdm(runs, disable=None)
        }
    ).T
    by_table = results.groupby(level=0).mean()
    print(by_table.round(1).to_string(), results.mean().round(2).to_string(), sep="\n\n")
    print(
        f"the queue's gain is negative on {(by_table['gain, queue'] < 0).sum()} of {len(by_table)}"
    )


if __name__ == "__main__":
    main()
