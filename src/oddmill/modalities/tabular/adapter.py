"""Ingestion and validation of tables."""

import pandas as pd

from oddmill.dataset.adapter import DataAdapter
from oddmill.inference.schema import Schema
from oddmill.validation.contract import Expectation, infer_column_expectations


class TabularAdapter(DataAdapter):
    """Infers expectations per column, and identifies rows by the `id` column."""

    def build_expectations(self, rows: pd.DataFrame, schema: Schema) -> list[Expectation]:
        return infer_column_expectations(rows, schema)

    def get_key_column(self, schema: Schema) -> str | None:
        return schema.id
