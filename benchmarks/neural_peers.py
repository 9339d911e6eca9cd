"""ICL against DeepOD's, and the autoencoder against PyOD's: defaults, one thread, clean tables.

pip install pyod && pip install --no-deps deepod==0.4.1
python benchmarks/neural_peers.py ADBENCH_DIRECTORY icl|autoencoder
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from oddmill.detectors.icl import ICL
from oddmill.detectors.reconstruction import Reconstruction
from tables import iter_problems

ICL_TABLES = ("thyroid", "cardio", "letter", "Pima", "Wilt")


def create_deepod_icl() -> Any:
    from deepod.models.tabular.icl import ICL as DeepODICL

    return DeepODICL(device="cpu", verbose=0)


def create_pyod_autoencoder() -> Any:
    from pyod.models.auto_encoder import AutoEncoder

    return AutoEncoder(device="cpu", verbose=0)


def measure_model(
    model: Any, scoring_method: str, train: np.ndarray, test: np.ndarray, is_anomaly: np.ndarray
) -> list[float]:
    start_time = time.perf_counter()
    model.fit(train)
    seconds = time.perf_counter() - start_time
    return [100 * roc_auc_score(is_anomaly, getattr(model, scoring_method)(test)), seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("method", choices=["icl", "autoencoder"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    # The first optimizer imports much of torch, which must not count in the baselines' time.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    create_model: Callable[[], Any]
    create_model, create_baseline, table_names = (
        (ICL, create_deepod_icl, ICL_TABLES)
        if options.method == "icl"
        else (Reconstruction, create_pyod_autoencoder, ())
    )
    results = {}
    for problem in iter_problems(options.directory, "clean", 0, table_names):
        scale = StandardScaler().fit(problem.train).transform
        data = scale(problem.train), scale(problem.test), problem.is_test_anomaly
        results[problem.name] = measure_model(
            create_model(), "anomaly_score", *data
        ) + measure_model(create_baseline(), "decision_function", *data)
        print(problem.name, np.round(results[problem.name], 2), flush=True)
    table = pd.DataFrame(results, ["AUROC", "seconds", "baseline AUROC", "baseline seconds"]).T
    mean = table.mean()
    speedup = table["baseline seconds"] / table["seconds"]
    print(f"\nMeans:\n{mean.round(2).to_string()}")
    print(
        f"{mean.iloc[3] / mean.iloc[1]:.1f} times as fast overall; per table {speedup.min():.1f} to"
        f" {speedup.max():.1f}"
    )


if __name__ == "__main__":
    main()
