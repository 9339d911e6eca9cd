"""The detection quality and alarm rates of `oddmill.fit` with default settings.

python benchmarks/detection.py ADBENCH_DIRECTORY

The alarm rates cover tables with at least 1,000 training rows. The ideal recall is that of a
threshold set on the test set's own normal rows.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score
from tqdm import tqdm

import oddmill
from tables import Problem, iter_problems


def measure_detection(problem: Problem, seed: int) -> dict[str, float]:
    start_time = time.perf_counter()
    scorer = oddmill.fit(problem.train, problem.label, seed)
    seconds = time.perf_counter() - start_time
    result = scorer.score(problem.test)
    is_anomaly = problem.is_test_anomaly
    scores = result["score"].to_numpy()
    flags = result["is_anomaly"].to_numpy()
    rates = {
        "AUROC": roc_auc_score(is_anomaly, scores),
        "AUPRC": average_precision_score(is_anomaly, scores),
    }
    if len(problem.train) >= 1_000:
        ideal_flags = scores[is_anomaly] > np.quantile(scores[~is_anomaly], 0.99)
        rates |= {
            "false alarms": flags[~is_anomaly].mean(),
            "recall": flags[is_anomaly].mean(),
            "ideal recall": ideal_flags.mean(),
        }
    return {name: 100 * rate for name, rate in rates.items()} | {"seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cases", nargs="+", default=["clean", "dirty", "few"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for case in options.cases:
        runs = (
            (p, seed)
            for seed in range(options.seeds)
            for p in iter_problems(options.directory, case, seed)
        )
        results = pd.DataFrame([measure_detection(*run) for run in tqdm(runs, case, disable=None)])
        print(case, results.mean().round(2).to_dict(), f"slowest {results['seconds'].max():.1f} s")


if __name__ == "__main__":
    main()
