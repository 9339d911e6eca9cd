"""`oddmill.fit` on sequences, with no labels in training.

SKAB (Katser and Kozitsin): trains on the first 400 rows of each file, and tests on the rest.
Tracks (UCY Zara, Lerner et al. 2007) have no anomalies, so every alarm on them is false.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
from sklearn.metrics import roc_auc_score

import oddmill

TRAINING_ROWS = 400
# The value of --candidates that leaves the choice to model selection.
ALL_CANDIDATES = "as it comes"


def measure_skab(directory: Path, candidates: list[str]) -> None:
    results = []
    for path in sorted(directory.glob("*.csv")):
        frame = pd.read_csv(path, sep=";").drop(columns="changepoint")
        is_anomaly = frame.pop("anomaly").to_numpy(bool)[TRAINING_ROWS:]
        for name in candidates:
            start_time = time.perf_counter()
            training = {"candidates": [] if name == ALL_CANDIDATES else [name]}
            scorer = oddmill.fit(frame[:TRAINING_ROWS], time="datetime", training=training)
            seconds = time.perf_counter() - start_time
            scored = scorer.score(frame)[TRAINING_ROWS:]
            flags = 100 * scored["is_anomaly"].to_numpy()
            results.append(
                {
                    "candidate": name,
                    "AUROC": 100 * roc_auc_score(is_anomaly, scored["score"]),
                    "recall %": flags[is_anomaly].mean(),
                    "false alarms %": flags[~is_anomaly].mean(),
                    "alarms before onset %": flags[: is_anomaly.argmax()].mean(),
                    "as a sequence %": 100 * (scorer.manifest.table.modality == "sequence"),
                    "seconds": seconds,
                }
            )
    table = pd.DataFrame(results).groupby("candidate", sort=False)
    print(table.mean().round(1).to_string())
    print("Median false alarms:", table["false alarms %"].median().round(1).to_dict())


def measure_tracks(directory: Path) -> None:
    scenes = {path.stem: pd.read_csv(path) for path in sorted(directory.glob("*.csv"))}
    for name, frame in scenes.items():
        is_train = frame["frame"] <= frame["frame"].quantile(0.6)
        scored = oddmill.fit(frame[is_train], time="frame", series="track").score(frame)[~is_train]
        print(f"{name}: {scored['is_anomaly'].mean():.1%} false alarms on its last 40%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skab", type=Path)
    parser.add_argument("--tracks", type=Path)
    parser.add_argument("--candidates", nargs="+", default=[ALL_CANDIDATES])
    options = parser.parse_args()
    if options.skab:
        measure_skab(options.skab, options.candidates)
    if options.tracks:
        measure_tracks(options.tracks)


if __name__ == "__main__":
    main()
