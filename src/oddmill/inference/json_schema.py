"""Builders of JSON schemas."""

from typing import Any

COLUMN_SCHEMAS: dict[str, dict[str, Any]] = {
    "number": {"type": ["number", "null"]},
    "boolean": {"type": ["boolean", "null"]},
    "category": {"type": ["string", "null"]},
    "timestamp": {"type": ["string", "null"], "format": "date-time"},
}


def make_object_schema(
    required: dict[str, Any], optional: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Return the schema of an object, from those of its `required` and `optional` properties."""
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def make_array_schema(item: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of an array whose elements have the schema `item`."""
    return {"type": "array", "items": item}
