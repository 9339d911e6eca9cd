"""The number and date formats of one file, which must be the same for all of its chunks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import pandas as pd

from oddmill.io.columns import find_column_indices
from oddmill.io.strings import map_cells, normalize_category


@dataclass
class DetectedDialect:
    """The formats that the chunks read so far imply, by column.

    If they are ambiguous or contradictory, the whole file is scanned.

    Attributes:
        read_frames: Reads the file again from its start.
        missing_codes: The declared codes for a missing value.
        decimal_marks: The marks that at least one cell requires.
        decimal_votes: The count of cells in the whole file that require a decimal point, minus the
            count of those that require a comma.
        applied_decimal_marks: The mark that earlier rows were parsed with.
        date_orders: The orders that at least one date requires.
        date_scanned_columns: The columns that were already scanned for their date order.
    """

    read_frames: Callable[[], Iterable[pd.DataFrame]]
    missing_codes: tuple[str, ...] = ()
    decimal_marks: dict[str, set[str]] = field(default_factory=dict)
    decimal_votes: dict[str, int] = field(default_factory=dict)
    applied_decimal_marks: dict[str, str] = field(default_factory=dict)
    date_orders: dict[str, set[str]] = field(default_factory=dict)
    date_scanned_columns: set[str] = field(default_factory=set)

    def scan_columns(self, names: Sequence[str]) -> Iterator[dict[str, pd.Series]]:
        """Yield the columns `names` of each chunk of the file, with missing codes masked."""
        for frame in self.read_frames():
            indices = find_column_indices(tuple(names), tuple(frame.columns.tolist()))
            yield {
                name: mask_missing_codes(frame.iloc[:, index], self.missing_codes)
                for name, index in indices.items()
            }


def mask_missing_codes(column: pd.Series, codes: tuple[str, ...]) -> pd.Series:
    """Return `column` with missing values in place of the declared `codes`."""
    if not codes:
        return column
    return column.mask(pd.Series(map_cells(column, normalize_category)).isin(codes).to_numpy())
