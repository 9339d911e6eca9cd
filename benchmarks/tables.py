"""The protocol that the table benchmarks share.

They take a directory of ADBench tables (Han et al. 2022, github.com/Minqi824/ADBench): `.npz` files
with the arrays `X` and `y`. Each is shuffled and truncated to 20,000 rows. Half of its normal rows
are in the training set.

    clean     the training set has no anomalies
    dirty     anomalies make up 5% of training, unlabelled (but at most half of all anomalies)
    few       as dirty, with up to ten of them labelled
    labelled  as dirty, with all of them labelled

All other rows are the test set.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from oddmill.dataset.config_inference import infer_config
from oddmill.dataset.ingestion import ingest_in_memory
from oddmill.io.table import Table
from oddmill.settings import Settings


@dataclass(frozen=True)
class Problem:
    """One train and test split. `train` has a column `label` if any row is labelled."""

    name: str
    train: pd.DataFrame
    is_train_anomaly: np.ndarray
    test: pd.DataFrame
    is_test_anomaly: np.ndarray

    @property
    def label(self) -> str | None:
        return "label" if "label" in self.train else None


def iter_problems(
    directory: Path, case: str, seed: int, table_names: Sequence[str] = ()
) -> Iterator[Problem]:
    for path in sorted(directory.glob("*.npz")):
        if table_names and path.stem.partition("_")[2] not in table_names:
            continue
        with np.load(path) as arrays:
            order = np.random.default_rng(seed).permutation(len(arrays["y"]))[:20_000]
            frame = pd.DataFrame(arrays["X"][order], dtype=float).add_prefix("x")
            is_anomaly = arrays["y"][order] == 1
        normal_train_count = (~is_anomaly).sum() // 2
        anomaly_train_count = (
            0 if case == "clean" else min(is_anomaly.sum() // 2, round(normal_train_count / 19))
        )
        is_train = np.where(
            is_anomaly,
            is_anomaly.cumsum() <= anomaly_train_count,
            (~is_anomaly).cumsum() <= normal_train_count,
        )
        is_labelled = is_anomaly & (
            is_anomaly.cumsum() <= {"few": 10, "labelled": anomaly_train_count}.get(case, 0)
        )
        train = frame.assign(label=np.where(is_labelled, 1, np.nan)) if is_labelled.any() else frame
        rng = np.random.default_rng(seed)
        train_indices, test_indices = (
            rng.permutation(np.flatnonzero(mask)) for mask in (is_train, ~is_train)
        )
        yield Problem(
            path.stem,
            train.iloc[train_indices],
            is_anomaly[train_indices],
            frame.iloc[test_indices],
            is_anomaly[test_indices],
        )


def prepare_training_rows(frame: pd.DataFrame, **overrides: Any) -> tuple[pd.DataFrame, Settings]:
    """Return the rows and settings that `oddmill.fit` would train on."""
    table = Table("table", frame.reset_index(drop=True))
    data = {"label": "label"} if "label" in frame else {}
    settings = infer_config([table], {"data": data} | overrides)[0]
    return ingest_in_memory(table, settings.data_schema, 0), settings
