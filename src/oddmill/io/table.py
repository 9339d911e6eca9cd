"""A table as it is read from its source, before any value is parsed."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from oddmill.io.columns import find_column_indices
from oddmill.io.dialect import DetectedDialect
from oddmill.io.strings import cell_to_text, map_cells

CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Table:
    """A table, or a chunk of one.

    Attributes:
        name: Identifies the table in messages.
        frame: The cells, indexed by the one-based row numbers of the source.
        malformed: The reason, by row number, for each row that could not be split into cells. Those
            rows are empty in `frame`.
        separator: The field separator of a delimited file.
        extra_columns: Columns that are already typed, and are stored with the rows.
        dialect: The detected formats, which all chunks of one file share.
    """

    name: str
    frame: pd.DataFrame
    malformed: dict[int, str] = field(default_factory=dict)
    separator: str | None = None
    extra_columns: pd.DataFrame | None = None
    dialect: DetectedDialect | None = None

    @staticmethod
    def concatenate(chunks: Iterable[Table]) -> Table:
        """Join the consecutive `chunks` of one table."""
        first, *others = chunks
        if not others:
            return first
        malformed = {
            row_number: reason
            for chunk in (first, *others)
            for row_number, reason in chunk.malformed.items()
        }
        frame = pd.concat([chunk.frame for chunk in (first, *others)])
        return replace(first, frame=frame, malformed=malformed)

    def take(self, rows: np.ndarray | slice) -> Table:
        """Return the rows at the positions `rows`."""
        frame = self.frame.iloc[rows]
        malformed = {
            row_number: reason
            for row_number, reason in self.malformed.items()
            if row_number in frame.index
        }
        extra_columns = None if self.extra_columns is None else self.extra_columns.iloc[rows]
        return replace(self, frame=frame, malformed=malformed, extra_columns=extra_columns)

    def get_raw_column(self, name: str | None) -> list[str | None] | None:
        """Return the column `name` as unparsed text, or None if the table lacks it."""
        indices = find_column_indices((name,), tuple(self.frame.columns.tolist())) if name else {}
        if not name or not indices:
            return None
        column = self.frame.iloc[:, indices[name]]
        if isinstance(column.dtype, pd.StringDtype):
            column = column.str.strip()
            return column.mask(column == "").to_numpy(object, na_value=None).tolist()
        return map_cells(column.astype(object).to_numpy(), cell_to_text).tolist()
