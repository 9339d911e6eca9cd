"""Parses a text column as numbers, with decimal commas, grouping and accounting parentheses."""

from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from oddmill.io.strings import MISSING_TOKENS

_EXPONENT = r"([eE][-+]?\d+)?"
_PATTERN_BY_MARK = {
    "point": rf"[-+]?((\d+|[1-9]\d{{0,2}}(,\d{{2,3}})*,\d{{3}})(\.\d*)?|\.\d+){_EXPONENT}",
    "comma": rf"[-+]?((\d+|[1-9]\d{{0,2}}(\.\d{{3}})+)(,\d*)?|,\d+){_EXPONENT}",
}
_AMBIGUOUS_NUMBER = rf"^\s*[-+]?[1-9]\d{{0,2}}[.,]\d{{3}}{_EXPONENT}\s*$"
_CHARACTER_BY_MARK = {"point": ".", "comma": ","}
_PREFIX_LENGTH = 64

type ParsedColumn = tuple[np.ndarray, np.ndarray]
"""A column's values, NaN where missing or invalid, and a mask of the invalid ones."""


class NumberParser:
    """Parses the column `text`.

    Most columns are plain: digits with one kind of decimal mark. Those need only an Arrow cast.
    """

    def __init__(self, text: pd.Series) -> None:
        self._text = text
        self._cells = pa.array(text)
        self._plain_mark, self._plain_values = _cast_plain(self._cells)

    def get_required_decimal_marks(self) -> set[str]:
        """Return the decimal marks that at least one cell requires."""
        if self._plain_mark is None:
            return {mark for mark, count in self._count_decisive_cells_by_mark().items() if count}
        decisive_count = _count_decisive_cells(
            self._cells[:_PREFIX_LENGTH], self._plain_mark
        ) or _count_decisive_cells(self._cells, self._plain_mark)
        return {self._plain_mark} if decisive_count else set()

    def count_decimal_votes(self) -> int:
        """Return how many more cells require a decimal point than a decimal comma."""
        counts = (
            {self._plain_mark: _count_decisive_cells(self._cells, self._plain_mark)}
            if self._plain_mark
            else self._count_decisive_cells_by_mark()
        )
        return counts.get("point", 0) - counts.get("comma", 0)

    def find_ambiguous_cells(self) -> pd.Series:
        """Return the cells whose value depends on the decimal mark, such as `1,234`."""
        if (
            self._plain_mark
            and not pc.any(
                pc.match_substring(self._cells, _CHARACTER_BY_MARK[self._plain_mark])
            ).as_py()
        ):
            return self._text.iloc[:0]
        text = self._text if self._plain_mark else self._normalized_text
        return text[text.str.match(_AMBIGUOUS_NUMBER)]

    def parse_values(self, mark: str | None) -> ParsedColumn:
        """Parse the column with the decimal `mark`, which may be None if no cell depends on it."""
        if self._plain_values is not None and mark in (self._plain_mark, None):
            return mask_infinite(self._plain_values)
        is_valid = self._valid_masks[mark or "point"]
        digits = self._normalized_text.where(is_valid).str.replace(
            "." if mark == "comma" else ",", ""
        )
        values, is_infinite = mask_infinite(digits.str.replace(",", ".").astype(float).to_numpy())
        return values, is_infinite | ~(
            is_valid | self._normalized_text.str.lower().isin(MISSING_TOKENS).to_numpy()
        )

    def _count_decisive_cells_by_mark(self) -> dict[str, int]:
        is_valid_for_both = self._valid_masks["point"] & self._valid_masks["comma"]
        return {
            mark: int((is_valid & ~is_valid_for_both).sum())
            for mark, is_valid in self._valid_masks.items()
        }

    @cached_property
    def _valid_masks(self) -> dict[str, np.ndarray]:
        return {
            mark: self._normalized_text.str.fullmatch(pattern).to_numpy()
            for mark, pattern in _PATTERN_BY_MARK.items()
        }

    @cached_property
    def _normalized_text(self) -> pd.Series:
        text = self._text.fillna("").str.normalize("NFKC").str.strip().str.replace("\u2212", "-")
        text = text.str.replace(r"^\((.+)\)$", r"-\1", regex=True)
        text = text.str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
        is_grouped = text.str.fullmatch("-?\\d{1,3}([ '\u2019]\\d{3})+([.,]\\d+)?")
        return text.mask(is_grouped, text.str.replace("[ '\u2019]", "", regex=True))


def mask_infinite(values: np.ndarray) -> ParsedColumn:
    """Return `values` with NaN in place of infinities, and a mask of those."""
    is_infinite = np.isinf(values)
    return (np.where(is_infinite, np.nan, values) if is_infinite.any() else values), is_infinite


def _count_decisive_cells(cells: pa.Array, mark: str) -> int:
    cells_with_mark = cells.filter(pc.match_substring(cells, _CHARACTER_BY_MARK[mark]))
    return len(cells_with_mark) - (
        pc.sum(pc.match_substring_regex(cells_with_mark, _AMBIGUOUS_NUMBER)).as_py() or 0
    )


def _cast_plain(cells: pa.Array) -> tuple[str | None, np.ndarray | None]:
    """Return the decimal mark and the values of a plain column, or None for both."""
    for mark, prepare in (
        ("point", _mask_empty_strings),
        ("point", _trim_and_mask_missing),
        ("comma", _convert_decimal_commas),
    ):
        try:
            # A failing cast still processes every cell, slowly, so try a prefix first.
            pc.cast(prepare(cells[:_PREFIX_LENGTH]), pa.float64())
            return mark, np.asarray(pc.cast(prepare(cells), pa.float64()))
        except pa.ArrowInvalid:
            continue
    return None, None


def _mask_empty_strings(cells: pa.Array) -> pa.Array:
    is_empty = pc.equal(pc.binary_length(cells), 0)
    return pc.if_else(is_empty, None, cells) if pc.any(is_empty).as_py() else cells


def _trim_and_mask_missing(cells: pa.Array) -> pa.Array:
    cells = pc.ascii_trim_whitespace(cells)
    return pc.if_else(
        pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_TOKENS, cells.type)), None, cells
    )


def _convert_decimal_commas(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(
        pc.replace_substring(_trim_and_mask_missing(cells), ".", "?"), ",", "."
    )
