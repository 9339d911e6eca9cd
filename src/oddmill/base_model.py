"""The base class of stored and validated models."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown fields and serializes by alias."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )


def omit_if_default(default: Any, stored_name: str | None = None) -> Any:
    """Declare a field that is serialized only if it differs from `default`.

    Models that do not use the field then keep their digest. See `stored_as` for `stored_name`.
    """
    return Field(default, alias=stored_name, exclude_if=lambda value: value == default)


def stored_as(stored_name: str, default: Any = ...) -> Any:
    """Declare a field whose key in stored and printed JSON is `stored_name`."""
    return Field(default, alias=stored_name)
