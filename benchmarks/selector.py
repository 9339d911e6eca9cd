"""Model selection against the default, a random choice and an oracle; and the pretraining gain.

python benchmarks/selector.py ADBENCH_DIRECTORY
"""

import argparse
from pathlib import Path

import pandas as pd
from sklearn.metrics import roc_auc_score
from tqdm import tqdm

from oddmill.inference.feature_batch import parse_frame
from oddmill.training.leaderboard import add_blended_trials, rank_candidates
from oddmill.training.model_search import ModelSearch, single_threaded_training
from tables import Problem, iter_problems, prepare_training_rows

DETECTORS = ("knn", "mahalanobis", "gmm", "iforest")


def measure_selection(problem: Problem, seed: int) -> dict[str, float]:
    search = ModelSearch(*prepare_training_rows(problem.train, seed=seed))
    trials = add_blended_trials(
        {candidate.name: search.run_trial(candidate) for candidate in search.candidates}
    )
    winner = rank_candidates(search, trials, {}).winner
    trainer = search.create_trainer(search.split_plan.final_train_indices)
    test_inputs = trainer.build_inputs(parse_frame(problem.test, search.settings.data_schema))
    with single_threaded_training():
        scores = {c.name: trainer.make_scoring_function(c)(test_inputs) for c in search.candidates}
    scores |= {n: scores["default"] + scores[n.partition(" & ")[2]] for n in trials if "&" in n}
    aurocs = pd.Series(
        {name: 100 * roc_auc_score(problem.is_test_anomaly, s) for name, s in scores.items()}
    )
    candidate_aurocs = aurocs[[candidate.name for candidate in search.candidates]]
    return candidate_aurocs.to_dict() | {
        "selector": aurocs[winner],
        "random choice": candidate_aurocs.mean(),
        "oracle": aurocs.max(),
        "non-default %": 100 * (winner != "default"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cases", nargs="+", default=["clean", "dirty", "labelled"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for case in options.cases:
        case_problems = iter_problems(options.directory, case, options.seed)
        results = pd.DataFrame(
            {p.name: measure_selection(p, options.seed) for p in tqdm(case_problems, disable=None)}
        ).T
        summary_columns = ["selector", "default", "random choice", "oracle", "non-default %"]
        print(
            f"\n{case}: mean AUROC over {len(results)}"
            f" tables\n{results[summary_columns].mean().round(2).to_string()}"
        )
        grid = {
            encoder or "raw": [f"{encoder}+{detector}".lstrip("+") for detector in DETECTORS]
            for encoder in ("", "infonce", "autoencoder")
        }
        complete_results = results.dropna(
            subset=[name for names in grid.values() for name in names]
        )
        table = pd.DataFrame(
            {encoder: complete_results[names].mean().to_numpy() for encoder, names in grid.items()},
            DETECTORS,
        )
        print(
            f"By features, over the {len(complete_results)} tables on which every candidate"
            f" ran:\n{table.round(2)}"
        )
        print(
            results.loc[results["non-default %"] > 0, ["selector", "default"]].round(1).to_string()
        )


if __name__ == "__main__":
    main()
