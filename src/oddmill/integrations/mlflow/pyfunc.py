"""The model as MLflow loads it. This file is copied into each version, beside the scoring code."""

import importlib
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel


class OddmillModel(PythonModel):
    def load_context(self, context: Any) -> None:
        config = context.model_config
        scorer_module = importlib.import_module(f"{config['package']}.inference.scorer")
        self.scorer = scorer_module.Scorer.from_directory(
            Path(context.artifacts["scorer"]), config["sha256"]
        )

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        rows = model_input
        if isinstance(rows, dict) and not any(map(pd.api.types.is_list_like, rows.values())):
            rows = [rows]
        return self.scorer.score_request(pd.DataFrame(rows))


set_model(OddmillModel())
