"""The contribution of one feature or region to a score."""

from typing import Any, NamedTuple

# The names in DataFrames and HTTP responses: the fields of `FeatureAttribution` after `row`.
EXPLANATION_FIELD_NAMES = ("column", "seen", "expected", "contribution")


class FeatureAttribution(NamedTuple):
    """One line of an explanation.

    Attributes:
        row: The index among the explained rows.
        column: The feature or region.
        seen: Its observed value.
        expected: Its expected value, given the other features.
        contribution: The decrease of the score if `expected` replaces `seen`.
    """

    row: int
    column: str
    seen: Any
    expected: Any
    contribution: float
