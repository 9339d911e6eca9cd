"""Consecutive typed rows of one input file."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file.

    Attributes:
        file: The name of the file.
        start: The number of preceding rows in the file.
        values: The typed values of the valid rows.
        invalid_mask: For each row, whether it could not be parsed.
        raw_columns: The unparsed id, time, series and `per` columns that the file has.
        errors: The messages about the invalid rows.
    """

    file: str
    start: int
    values: FeatureBatch
    invalid_mask: np.ndarray
    raw_columns: dict[str, list[str | None]]
    errors: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.invalid_mask)

    @cached_property
    def _value_indices(self) -> np.ndarray:
        return np.cumsum(~self.invalid_mask) - 1

    def take(self, rows: list[int]) -> Chunk:
        """Return the rows at the indices `rows`, which count invalid rows too."""
        value_indices = self._value_indices[rows]
        invalid_mask = self.invalid_mask[rows]
        raw_columns = {
            column: [cells[row] for row in rows] for column, cells in self.raw_columns.items()
        }
        return replace(
            self,
            values=self.values.take(value_indices[~invalid_mask]),
            invalid_mask=invalid_mask,
            raw_columns=raw_columns,
        )

    @staticmethod
    def concatenate(parts: list[Chunk]) -> Chunk:
        """Join `parts`, with the file and start of the first."""
        return replace(
            parts[0],
            values=FeatureBatch.concatenate([part.values for part in parts]),
            invalid_mask=np.concatenate([part.invalid_mask for part in parts]),
            raw_columns={
                column: list(chain(*(part.raw_columns[column] for part in parts)))
                for column in parts[0].raw_columns
            },
            errors=[error for part in parts for error in part.errors],
        )
