"""Infers the settings of a new project from its tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from oddmill.dataset.column_types import (
    TYPE_INFERENCE_ROWS,
    InferredColumnType,
    find_column,
    find_running_totals,
    infer_column_types,
)
from oddmill.dataset.order_inference import infer_ordering
from oddmill.errors import DataError, SettingsError
from oddmill.io.columns import format_names, normalize_column_name
from oddmill.io.strings import BOOLEAN_TOKENS, parse_labels
from oddmill.io.table import Table
from oddmill.settings import COLUMN_ROLES, Settings, validate_settings

_REQUESTED_REASON = "as requested"
_RUNNING_TOTAL_COLUMN = InferredColumnType("ignore", "a running total", "running_total")


class InferredConfig(NamedTuple):
    """`order_reason` explains `data.ordered`. It is empty unless that setting was inferred."""

    settings: Settings
    column_types: dict[str, InferredColumnType]
    order_reason: str


def concatenate_table_heads(tables: list[Table]) -> pd.DataFrame:
    """Concatenate the first rows of `tables`, merging columns with equal normalized names.

    Raises:
        DataError: One of several tables has duplicate column names.
    """
    if len(tables) == 1:
        return tables[0].frame
    # The first spelling of each normalized name.
    canonical_names: dict[str, str] = {}
    frames = []
    for table in tables:
        columns = table.frame.columns
        if columns.has_duplicates:
            duplicates = format_names(columns[columns.duplicated()])
            raise DataError(
                f"{table.name}: several columns are named {duplicates}", code="duplicate_column"
            )
        names = list(columns)
        if len({normalize_column_name(name) for name in names}) == len(names):
            names = [canonical_names.get(normalize_column_name(name), name) for name in names]
        frame = table.frame.set_axis(names, axis=1)
        canonical_names = {normalize_column_name(name): name for name in names} | canonical_names
        frames.append(frame.iloc[: max(TYPE_INFERENCE_ROWS // len(tables), 100)].astype(object))
    return pd.concat(frames, ignore_index=True)


def infer_config(
    tables: list[Table], config: dict[str, Any], ignored_columns: Sequence[str] = ()
) -> InferredConfig:
    """Complete the partial settings in `config` with column types and `data.ordered`.

    Raises:
        DataError: `tables` have no rows or no usable column, or lack a column that is named.
        SettingsError: The column roles in `config` are inconsistent.
    """
    frame = concatenate_table_heads(tables)
    if frame.empty:
        raise DataError(f"{tables[0].name} has no rows", code="empty_source")
    data = dict(config["data"])
    header = [str(name) for name in frame.columns]
    roles = {find_column(name, header, "ignore"): _REQUESTED_REASON for name in ignored_columns}
    for role in COLUMN_ROLES:
        if data.get(role):
            data[role] = find_column(data[role], header, role)
            if roles.get(data[role]) == "label":
                raise SettingsError(
                    f"column {data[role]!r} cannot be both the label and the {role}",
                    code="conflicting_settings",
                )
            roles[data[role]] = role
    if data.get("normal") and not data.get("label"):
        raise SettingsError(
            "`normal` is a value of the label column, but `label` is not set",
            code="missing_setting",
        )

    column_types = infer_column_types(frame, roles)
    column_types |= {
        name: InferredColumnType(kind, _REQUESTED_REASON, "requested")
        for name, kind in config.get("columns", {}).items()
    }
    columns = {name: inferred.kind for name, inferred in column_types.items()}
    if set(columns.values()) == {"ignore"}:
        reasons = "; ".join(
            f"{name!r} ({inferred.reason})" for name, inferred in list(column_types.items())[:8]
        )
        raise DataError(f"no column is left to train on: {reasons}", code="no_feature_columns")
    if data.get("label"):
        check_labels(frame[data["label"]], data.get("normal"))
    if data.get("series") and not data.get("time"):
        raise SettingsError(
            "`series` requires `time`, which orders each series", code="missing_setting"
        )

    config = config | {"columns": columns}
    order_reason = ""
    if data.get("time") and "ordered" not in data:
        data["ordered"], order_reason = _infer_ordered_setting(tables, config, data)
    if data.get("ordered") not in (True, "true"):
        # If rows are scored independently, every later total would be out of range.
        plain_number = InferredColumnType("number")
        numeric_names = [name for name in column_types if column_types[name] == plain_number]
        totals = find_running_totals(tables[0].frame, numeric_names)
        if any(kind != "ignore" and name not in totals for name, kind in columns.items()):
            column_types |= dict.fromkeys(totals, _RUNNING_TOTAL_COLUMN)
            columns |= dict.fromkeys(totals, "ignore")
    return InferredConfig(validate_settings(config | {"data": data}), column_types, order_reason)


def _infer_ordered_setting(
    tables: list[Table], config: dict[str, Any], data: dict[str, Any]
) -> tuple[bool, str]:
    try:
        sequence_settings = validate_settings(config | {"data": data | {"ordered": True}})
    except SettingsError:
        return False, "it has no other columns"
    is_ordered, reason = infer_ordering(tables, sequence_settings.data_schema)
    if data.get("series") and not is_ordered:
        return True, "it has series"
    return is_ordered, reason


def check_labels(column: pd.Series, normal_value: str | None) -> None:
    """Check that the label `column` does not use a value other than `normal_value` for normal.

    Raises:
        DataError: No row has `normal_value`, so normal rows would count as anomalies.
    """
    labels = pd.Series(parse_labels(column, normal_value), dtype=object)
    counts = labels.value_counts()
    if "" in counts.index or counts.empty:
        return
    if not normal_value and set(counts.index) <= BOOLEAN_TOKENS.keys() and labels.isna().any():
        return
    if labels.notna().mean() > 0.5 or counts.index.isin(["normal", "ok", "good", "benign"]).any():
        raise DataError(
            f"no row of {column.name!r} has the normal value {normal_value or '0'!r}; it contains"
            f" {format_names(counts.index, 5)}. Set `normal` to the value that means normal",
            code="missing_normal_label",
        )
