"""Settings for what a file leaves ambiguous."""

import codecs
import re
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, field_validator

from oddmill.base_model import FrozenModel, omit_if_default


class ParseOptions(FrozenModel):
    """Resolves ambiguous formats. A file that is unambiguous takes precedence."""

    encoding: str | None = Field(
        default=None,
        description="The encoding of text that is neither UTF-8 nor UTF-16, such as `cp1252`.",
    )
    decimal: Literal["point", "comma"] | None = Field(
        default=None, description="`point` or `comma`: the decimal mark of an ambiguous file."
    )
    dates: Literal["day-first", "month-first"] | None = Field(
        default=None, description="`day-first` or `month-first`: the order of ambiguous dates."
    )
    sheet: str | None = Field(
        default=None, description="The sheet to read, if a workbook has several with tables."
    )
    missing: tuple[str, ...] = Field(
        default=(), description="Additional codes for a missing value."
    )
    frame_rate: Annotated[
        Annotated[float, Field(gt=0, le=10_000)] | None,
        Field(description="Frames per second, for clips that are directories of images."),
    ] = omit_if_default(None)

    @cached_property
    def numeric_missing_codes(self) -> list[float]:
        """The codes in `missing` that are numbers."""
        return [
            float(code)
            for code in self.missing
            if re.fullmatch(r"[-+]?\d+\.?\d*([eE][-+]?\d+)?", code)
        ]

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            codecs.lookup(name or "utf-8")
        except LookupError:
            raise ValueError(f"{name!r} is not a known encoding") from None
        return name
