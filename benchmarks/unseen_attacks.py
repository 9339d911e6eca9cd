"""NSL-KDD's attack types that occur only in its test file, against that file's normal rows.

The directory holds train.csv.gz and test.csv.gz, with each row's type in the column `attack`
(Tavallaee et al. 2009, unb.ca/cic/datasets/nsl.html).

python benchmarks/unseen_attacks.py NSL_KDD_DIRECTORY
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import oddmill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    train, test = (pd.read_csv(directory / f"{name}.csv.gz") for name in ("train", "test"))
    is_normal = test["attack"] == "normal"
    is_unseen = ~test["attack"].isin(train["attack"])
    results = []
    for seed in range(3):
        result = oddmill.fit(train, "attack", seed, normal="normal").score(test)
        scores = result["score"]
        results.append(
            {
                "AUROC, all types": roc_auc_score(~is_normal, scores),
                "AUROC, unseen types": roc_auc_score(
                    is_unseen[is_normal | is_unseen], scores[is_normal | is_unseen]
                ),
                "recall of unseen types at 1% false alarms": (
                    scores[is_unseen] > np.quantile(scores[is_normal], 0.99)
                ).mean(),
                "is_anomaly on normal rows": result["is_anomaly"][is_normal].mean(),
                "is_anomaly on unseen types": result["is_anomaly"][is_unseen].mean(),
            }
        )
    print(
        (100 * pd.DataFrame(results).T).assign(mean=lambda f: f.mean(axis=1)).round(1).to_string()
    )

    training = {"candidates": ["default"], "hide_types": True}
    unseen_type_results = oddmill.fit(
        train, "attack", normal="normal", training=training
    ).evaluation.hidden_types
    rates = pd.DataFrame([row.model_dump() for row in unseen_type_results]).groupby("model")
    print("\nLeave-one-type-out on the training file, mean %:")
    print((100 * rates[["apcer", "bpcer", "acer"]].mean()).round(1))


if __name__ == "__main__":
    main()
