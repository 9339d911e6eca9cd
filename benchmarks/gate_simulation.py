"""Simulated retrains through the real gate, evaluated with labels that the gate never receives.

python benchmarks/gate_simulation.py ADBENCH_DIRECTORY NSL_KDD_DIRECTORY

On each table of at least 3,000 rows, scorers of mixed quality are trained on the dirty case.
A third of the test rows, at most 1,500, form the holdout set: labelled, or unlabelled with at
most 5% anomalies. The other test rows give the true AUROC.
"""

import argparse
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from tqdm import tqdm

import oddmill
from oddmill.dataset.rows import SPLIT, Split
from oddmill.inference.scorer import Scorer
from oddmill.registry.gate.column_sensitivity import find_lost_sensitivity
from oddmill.registry.gate.comparison import HoldoutSet, compare_scorers
from oddmill.registry.gate.decision import compute_verdict
from oddmill.registry.gate.forgetting import ScoredBatch, find_lost_alarms, find_lost_labels
from oddmill.registry.ledger.evidence import Evidence
from oddmill.settings import GateSettings, ValidationSettings
from oddmill.validation.screening import screen_batch
from tables import Problem, iter_problems, prepare_training_rows

MIN_AUROC_DIFFERENCE = 0.05
OTHER_METHODS = ("mahalanobis", "iforest", "autoencoder+knn")


def fit_candidate(frame: pd.DataFrame, candidate: str = "default", **methods: Any) -> Scorer:
    columns = dict.fromkeys(frame.columns, "number")
    training = {"candidates": [candidate], "methods": methods}
    return oddmill.fit(frame.assign(label=None), "label", columns=columns, training=training)


def fit_scorer_pool(train: pd.DataFrame) -> dict[str, Scorer]:
    """Fit a reference scorer, degraded variants of it, and other methods on the same rows."""
    rng = np.random.default_rng(0)
    return {
        "reference": fit_candidate(train),
        "degraded: 25 rows": fit_candidate(train[:25]),
        "degraded: shuffled columns": fit_candidate(
            train.apply(lambda c: rng.permutation(c.to_numpy()))
        ),
        "degraded: biased sample": fit_candidate(
            train[train.rank().sum(axis=1).rank(pct=True) < 0.3]
        ),
        "degraded: two trees": fit_candidate(train, "iforest", iforest={"trees": 2}),
    } | {f"method: {name}": fit_candidate(train, name) for name in OTHER_METHODS}


def make_holdout_set(frame: pd.DataFrame, scorer: Scorer) -> HoldoutSet:
    rows = prepare_training_rows(frame, columns=scorer.manifest.table.features)[0]
    return HoldoutSet.from_batches([rows.assign(**{SPLIT: Split.GATE})], scorer, ())


def is_promoted(challenger: Scorer, champion: Scorer, holdout_set: HoldoutSet) -> bool:
    comparison = compare_scorers(challenger, champion, holdout_set, GateSettings(), seed=0)
    # Another method is a change of settings; the same one can differ only by its data.
    is_same_method = challenger.manifest.candidate == champion.manifest.candidate
    sample = holdout_set.sample
    unlabelled = sample.feature_batch.take(pd.isna(sample.anomaly_types))
    batch = ScoredBatch("the holdout set", unlabelled, challenger.score_batch(unlabelled))
    numeric_frame = pd.DataFrame(
        unlabelled.numeric_values, columns=unlabelled.schema.numeric_columns
    )
    regressions = [
        *find_lost_alarms(challenger, champion, [batch]),
        *find_lost_labels(challenger, champion, sample.take(sample.is_anomalous), unlabelled),
        *find_lost_sensitivity(challenger, champion, unlabelled, numeric_frame, seed=0),
    ]
    evidence = Evidence(
        challenger=2,
        champion=1,
        newer_data=is_same_method,
        changed_settings=not is_same_method,
        changed_method=not is_same_method,
        regressions=regressions,
        **comparison,
    )
    return compute_verdict(evidence, GateSettings()).action == "promote"


def make_gate_frame(problem: Problem, row_indices: np.ndarray, labelled: bool) -> pd.DataFrame:
    frame = problem.test.iloc[row_indices]
    is_anomaly = problem.is_test_anomaly[row_indices]
    if labelled:
        return frame.assign(label=np.where(is_anomaly, 1, np.nan))
    return frame[~is_anomaly | (is_anomaly.cumsum() <= (~is_anomaly).sum() / 19)].assign(label=None)


def simulate_retrains(problem: Problem) -> Iterator[dict[str, Any]]:
    gate_indices, test_indices = np.split(
        np.arange(len(problem.test)), [min(len(problem.test) // 3, 1_500)]
    )
    pool = fit_scorer_pool(problem.train[:4_000])
    true_aurocs = {
        n: roc_auc_score(
            problem.is_test_anomaly[test_indices], s.score(problem.test.iloc[test_indices])["score"]
        )
        for n, s in pool.items()
    }
    for labelled in (True, False):
        frame = make_gate_frame(problem, gate_indices, labelled)
        if labelled and frame["label"].count() < GateSettings().min_anomalies:
            continue
        holdout_set = make_holdout_set(frame, pool["reference"])
        for challenger_name, champion_name in permutations(pool, 2):
            gain = true_aurocs[challenger_name] - true_aurocs[champion_name]
            if (
                "reference" in (challenger_name, champion_name)
                and abs(gain) >= MIN_AUROC_DIFFERENCE
            ):
                yield {
                    "challenger": "clearly better" if gain > 0 else "clearly worse",
                    "cause": (
                        challenger_name if champion_name == "reference" else champion_name
                    ).partition(":")[0],
                    "labels": labelled,
                    "promoted": is_promoted(
                        pool[challenger_name], pool[champion_name], holdout_set
                    ),
                }
    yield from simulate_drift_retrains(problem, gate_indices, pool["reference"])


def simulate_drift_retrains(
    problem: Problem, gate_indices: np.ndarray, champion: Scorer
) -> Iterator[dict[str, Any]]:
    """Shift a third of the columns linearly over the rows, up to one standard deviation."""
    train = problem.train[:4_000]
    for seed in range(3):
        rng = np.random.default_rng(seed)
        is_drifting = rng.permutation(train.shape[1]) < train.shape[1] / 3
        shift = is_drifting * rng.choice([-1, 1], train.shape[1]) * train.std().to_numpy()
        challenger = fit_candidate(train + np.outer(np.linspace(0, 1, len(train)), shift))
        for labelled in (True, False):
            frame = make_gate_frame(problem, gate_indices, labelled)
            frame[train.columns] += np.outer(rng.uniform(0.9, 1, len(frame)), shift)
            if not labelled or frame["label"].count() >= GateSettings().min_anomalies:
                promoted = is_promoted(challenger, champion, make_holdout_set(frame, champion))
                yield {
                    "challenger": "retrained after drift",
                    "cause": "drift",
                    "labels": labelled,
                    "promoted": promoted,
                }


def measure_incident_screening(directory: Path) -> pd.DataFrame:
    """Return the % of held batches of 400 connections, for a champion trained without attacks."""
    rows = pd.read_csv(directory / "train.csv.gz").sample(frac=1, random_state=0)
    normal = rows[rows["attack"] == "normal"]
    champion = oddmill.fit(normal[:6_000], ignore="attack", training={"candidates": ["default"]})
    counts = rows["attack"].value_counts()
    results = {}
    for attack in counts.index[counts >= 100]:
        for attack_fraction in (0.25, 0.5):
            attack_rows = rows[rows["attack"] == attack][-int(400 * attack_fraction) :]
            nights = [
                pd.concat([attack_rows, normal[6_000 + 400 * n :][: 400 - len(attack_rows)]])
                for n in range(10)
            ]
            is_held = [
                bool(screen_batch(champion, night, normal[:6_000], ValidationSettings()).code)
                for night in nights
            ]
            results[attack, f"{attack_fraction:.0%} of the batch"] = 100 * np.mean(is_held)
    return pd.Series(results).unstack()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adbench", type=Path)
    parser.add_argument("nsl_kdd", type=Path)
    options = parser.parse_args()
    large_problems = [
        p
        for p in iter_problems(options.adbench, "dirty", 0)
        if len(p.train) + len(p.test) >= 3_000 and p.is_test_anomaly.sum() >= 30
    ]
    results = pd.DataFrame(
        [
            case
            for problem in tqdm(large_problems, disable=None)
            for case in simulate_retrains(problem)
        ]
    )
    print(f"{len(results)} retrains on {len(large_problems)} tables")
    for keys in (["labels", "challenger"], ["labels", "challenger", "cause"]):
        print(
            results.groupby(keys)["promoted"]
            .agg(retrains="size", promoted="sum", rate="mean")
            .round(3)
        )
    print(f"\nBatches held for review, in %:\n{measure_incident_screening(options.nsl_kdd)}")


if __name__ == "__main__":
    main()
