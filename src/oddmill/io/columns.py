"""Column names: normalization, lookup and formatting."""

import unicodedata
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any

from oddmill.errors import DataError

MAX_COLUMNS = 20_000


def normalize_column_name(name: Hashable) -> str:
    """Return `name` without the differences in case and spacing that exports introduce."""
    return "_".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


@lru_cache(maxsize=64)
def find_column_indices(requested: tuple[str, ...], header: tuple[Hashable, ...]) -> dict[str, int]:
    """Return the index in `header` of each `requested` column that it contains.

    An exact match takes precedence over a normalized one.

    Raises:
        DataError: Several columns match one name.
    """
    exact: dict[str, list[int]] = {}
    normalized: dict[str, list[int]] = {}
    names = set(requested)
    for index, name in enumerate(header):
        exact.setdefault(str(name), []).append(index)
        if str(name) not in names:
            normalized.setdefault(normalize_column_name(name), []).append(index)
    indices: dict[str, int] = {}
    for name in requested:
        matches = exact.get(name) or normalized.get(normalize_column_name(name), [])
        if len(matches) > 1:
            raise DataError(
                f"{len(matches)} columns are named {name!r}; rename all but one",
                code="duplicate_column",
            )
        if matches:
            indices[name] = matches[0]
    return indices


def format_names(names: Iterable[Hashable], max_names: int = 8) -> str:
    """Quote and join the first `max_names` of `names`, and count the rest."""
    quoted = [repr(str(name)) for name in names]
    suffix = f" and {len(quoted) - max_names} more" if len(quoted) > max_names else ""
    return ", ".join(quoted[:max_names]) + suffix


def get_user_columns(names: Iterable[Any]) -> list[Any]:
    """Return `names`, or a DataFrame's columns, without those that oddmill adds to stored rows."""
    return [name for name in names if not str(name).startswith("_oddmill_")]
