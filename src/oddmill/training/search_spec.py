"""The picklable inputs of a model search."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from oddmill.settings import Settings
from oddmill.training.model_search import ModelSearch


@dataclass
class SearchSpec:
    """Pickling omits `search`, so each worker builds an identical one from the fields."""

    rows: pd.DataFrame
    settings: Settings
    base_directory: Path

    @cached_property
    def search(self) -> ModelSearch:
        return ModelSearch(self.rows, self.settings, self.base_directory)

    def __reduce__(self) -> tuple[type, tuple[pd.DataFrame, Settings, Path]]:
        return SearchSpec, (self.rows, self.settings, self.base_directory)
