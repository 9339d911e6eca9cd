"""`oddmill score` on a million-row CSV against pandas with PyOD's KNN, trained on the same rows.

Each is a fresh process that loads its model, reads the file, and writes ids, scores and flags.

pip install pyod
python benchmarks/score_command.py [--trained-on 10000 50000] [--table FILE.npz]
"""

import argparse
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from pyod.models.knn import KNN
from sklearn.preprocessing import StandardScaler

from large_tables import make_synthetic_table, measure_oddmill, measure_process
from oddmill.io.writers import write_table

ROW_COUNT = 1_000_000

_BASELINE_PROGRAM = """
import pickle, sys, pandas
scaler, knn = pickle.load(open(sys.argv[1], "rb"))
rows = pandas.read_csv(sys.argv[2], index_col="id")
scores = knn.decision_function(scaler.transform(rows))
result = pandas.DataFrame({"score": scores, "is_anomaly": scores > knn.threshold_}, rows.index)
result.to_csv(sys.argv[3])
"""


def make_input_table(path: Path | None, row_count: int) -> pd.DataFrame:
    """Return synthetic rows, or the shuffled ADBench table at `path` repeated to `row_count`."""
    if path is None:
        return make_synthetic_table(row_count)
    x = np.random.default_rng(0).permutation(np.load(path)["X"].astype(float))
    frame = pd.DataFrame(np.resize(x, (row_count, x.shape[1])).round(6)).add_prefix("x")
    return frame.rename_axis("id").reset_index()


def compare_with_baseline(
    directory: Path, train: pd.DataFrame, input_path: Path, repeats: int
) -> dict[str, float]:
    project = directory / "project"
    model_path = directory / "knn.pickle"
    write_table(train, directory / "train.csv")
    measure_oddmill("init", project, "--data", directory / "train.csv", "--id", "id")
    measure_oddmill("-C", project, "run")
    scaler = StandardScaler().fit(x := train.drop(columns="id"))
    model_path.write_bytes(pickle.dumps((scaler, KNN().fit(scaler.transform(x)))))
    oddmill_runs = []
    baseline_runs = []
    for _ in range(repeats):
        # Rows that are in the log already would not be written again.
        shutil.rmtree(project / "predictions", ignore_errors=True)
        oddmill_runs.append(
            measure_oddmill("-C", project, "score", input_path, "-o", directory / "oddmill.csv")
        )
        baseline_runs.append(
            measure_process(
                sys.executable,
                "-c",
                _BASELINE_PROGRAM,
                model_path,
                input_path,
                directory / "baseline.csv",
            )
        )
    oddmill_medians, baseline_medians = (
        pd.DataFrame(runs).median() for runs in (oddmill_runs, baseline_runs)
    )
    ratio = baseline_medians["seconds"] / oddmill_medians["seconds"]
    return {**oddmill_medians, **baseline_medians.add_prefix("KNN "), "speedup": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trained-on", type=int, nargs="+", default=[10_000, 50_000])
    parser.add_argument("--table", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    results = {}
    rows = make_input_table(options.table, max(options.trained_on) + ROW_COUNT)
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_table(rows[-ROW_COUNT:], input_path := Path(temporary_directory, "night.csv"))
        for row_count in options.trained_on:
            results[row_count] = compare_with_baseline(
                Path(temporary_directory, str(row_count)),
                rows[:row_count],
                input_path,
                options.repeats,
            )
    print(pd.DataFrame(results).T.round(1).to_string())


if __name__ == "__main__":
    main()
