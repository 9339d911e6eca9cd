"""The default scorer against PyOD's KNN, both fitted on the same 10,000 rows.

pip install pyod
python benchmarks/scoring_speed.py ADBENCH_DIRECTORY
"""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from pyod.models.knn import KNN
from sklearn.preprocessing import StandardScaler

import oddmill

ROW_COUNT = 10_000


def measure_min_seconds(function: Callable[[], object], call_count: int) -> float:
    return min(timeit.repeat(function, number=call_count, repeat=5)) / call_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    results = {}
    for path in sorted(parser.parse_args().directory.glob("*.npz")):
        x = np.random.default_rng(0).permutation(np.load(path)["X"].astype(float))
        if len(x) < 1.9 * ROW_COUNT:
            continue
        frame = pd.DataFrame(x[: 2 * ROW_COUNT]).add_prefix("x")
        scaled = StandardScaler().fit_transform(frame)
        score_oddmill = oddmill.fit(frame[:ROW_COUNT]).score
        score_baseline = KNN().fit(scaled[:ROW_COUNT]).decision_function
        test_row_count = len(frame) - ROW_COUNT
        rows_per_second = [
            test_row_count / measure_min_seconds(partial(f, rows[ROW_COUNT:]), 1)
            for f, rows in ((score_oddmill, frame), (score_baseline, scaled))
        ]
        latencies = [
            1e6 * measure_min_seconds(partial(f, rows[-1:]), 100)
            for f, rows in ((score_oddmill, frame), (score_baseline, scaled))
        ]
        results[path.stem] = [
            x.shape[1],
            *rows_per_second,
            rows_per_second[0] / rows_per_second[1],
            *latencies,
            latencies[1] / latencies[0],
        ]
    headers = [
        "columns",
        "rows/s",
        "KNN rows/s",
        "batch ratio",
        "µs per call",
        "KNN µs",
        "single ratio",
    ]
    table = pd.DataFrame(results, headers).T
    print(table.round(1).to_string())
    print(
        "Geometric means:",
        np.exp(np.log(table[["batch ratio", "single ratio"]]).mean()).round(2).to_dict(),
    )


if __name__ == "__main__":
    main()
