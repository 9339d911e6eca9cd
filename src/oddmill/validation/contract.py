"""The contract: a Great Expectations suite on a table's structure, stored as JSON.

No inferred expectation limits the values of a single row, since unusual rows must reach the model.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from oddmill.dataset.rows import (
    FILE,
    IS_MODEL_SELECTED,
    LABEL,
    PARSE_ERROR,
    get_anomaly_types,
    get_flag_mask,
)
from oddmill.errors import SettingsError
from oddmill.inference.schema import Schema
from oddmill.modality import get_modality

type Expectation = dict[str, Any]

EXPECT_COLUMN_SET = "expect_table_columns_to_match_set"
EXPECT_ROW_COUNT = "expect_table_row_count_to_be_between"
EXPECT_TYPE = "expect_column_values_to_be_of_type"
EXPECT_NOT_NULL = "expect_column_values_to_not_be_null"
EXPECT_UNIQUE_COUNT = "expect_column_unique_value_count_to_be_between"
EXPECT_MEDIAN_RANGE = "expect_column_median_to_be_between"
EXPECT_VALUE_RANGE = "expect_column_values_to_be_between"

MAX_VALIDATED_COLUMNS = 200
DTYPES = {"number": "float64", "category": "str", "boolean": "boolean", "timestamp": "datetime64"}


def select_presumed_normal(rows: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Return the `rows` for which `is_presumed_normal` is true."""
    return rows[is_presumed_normal(rows, schema)]


def is_presumed_normal(rows: pd.DataFrame, schema: Schema) -> np.ndarray:
    """Return a mask of the readable `rows` that are neither known anomalies nor model-selected."""
    is_anomalous = get_anomaly_types(rows, schema).astype(bool)
    is_excluded = is_anomalous | get_flag_mask(rows, IS_MODEL_SELECTED)
    return rows[PARSE_ERROR].isna().to_numpy() & ~is_excluded


def get_status_columns(schema: Schema) -> list[str]:
    """Return the columns that `is_presumed_normal` reads."""
    return [PARSE_ERROR, LABEL, IS_MODEL_SELECTED, *filter(None, [schema.label])]


def _get_required_columns(schema: Schema) -> list[str]:
    return [name for name in schema.columns if name != schema.label]


def infer_contract(rows: pd.DataFrame, schema: Schema) -> list[Expectation]:
    """Return expectations that hold for `rows`, for each file, and for each contiguous segment."""
    required_columns = _get_required_columns(schema)
    contract = [
        make_expectation(EXPECT_COLUMN_SET, column_set=required_columns, exact_match=False),
        make_expectation(EXPECT_ROW_COUNT, min_value=1),
    ]
    adapter = get_modality(schema.modality).get_data_adapter()
    return contract + adapter.build_expectations(select_presumed_normal(rows, schema), schema)


def infer_column_expectations(rows: pd.DataFrame, schema: Schema) -> list[Expectation]:
    """Return expectations on the type, missing values, variation and scale of each column."""
    contract = []
    subset_indices = np.array_split(np.arange(len(rows)), np.clip(len(rows) // 100, 1, 8))
    subset_indices += list(rows.groupby(FILE).indices.values())
    names = list(schema.features)
    for name in names[:: math.ceil(len(names) / MAX_VALIDATED_COLUMNS)]:
        kind = schema.features[name]
        contract.append(make_expectation(EXPECT_TYPE, column=name, type_=DTYPES[kind]))
        if len(rows) and name in schema.model_input_schema.features:
            column = rows[name]
            subsets = [column.iloc[indices] for indices in subset_indices]
            expectations = [_infer_not_null(name, subsets), _infer_not_constant(column, subsets)]
            if kind == "number" and schema.traits.is_ordered:
                expectations.append(infer_scale_bounds(column))
            elif kind == "number":
                expectations.append(_infer_median_bounds(column, subsets))
            contract += filter(None, expectations)
    return contract


def infer_scale_bounds(column: pd.Series) -> Expectation | None:
    """Bound the median of a `column` whose level may drift, but not by a factor of three.

    Returns None unless the values are positive and mostly within one order of magnitude.
    """
    low, high = column.quantile([0.1, 0.9]).tolist()
    if not low > high / 10:
        return None
    bounds = {"min_value": float(f"{low / 3:.3g}"), "max_value": float(f"{3 * high:.3g}")}
    return make_expectation(EXPECT_MEDIAN_RANGE, 20, column=str(column.name), **bounds)


def make_expectation(
    expectation_type: str, min_rows: int | None = None, **kwargs: Any
) -> Expectation:
    """Return an inferred expectation. It is skipped for batches with fewer than `min_rows` rows."""
    meta: dict[str, Any] = {"inferred": True} | ({"min_rows": min_rows} if min_rows else {})
    return {"type": expectation_type, "kwargs": kwargs, "meta": meta}


def _infer_not_null(name: str, subsets: list[pd.Series]) -> Expectation | None:
    present_fraction = float(min(subset.notna().mean() for subset in subsets))
    if present_fraction < 0.05:
        return None
    # Enough rows that half the usual fraction cannot occur by chance.
    min_rows = 5 if present_fraction > 0.99 else int(60 / present_fraction)
    mostly = round(present_fraction / 2, 2)
    return make_expectation(EXPECT_NOT_NULL, min_rows, column=name, mostly=mostly)


def _infer_not_constant(column: pd.Series, subsets: list[pd.Series]) -> Expectation | None:
    values = column.dropna()
    nonmodal_fraction = 1 - values.value_counts(normalize=True).max() if len(values) else 0
    if nonmodal_fraction < 0.02:
        return None
    min_rows = max(20, int(14 / nonmodal_fraction * len(column) / len(values)))
    # A date or a work shift is legitimately constant within one batch.
    change_rate = (values.to_numpy()[1:] != values.to_numpy()[:-1]).mean()
    if change_rate < nonmodal_fraction / 10:
        return None
    if any(len(subset) >= min_rows and subset.nunique() < 2 for subset in subsets):
        return None
    return make_expectation(EXPECT_UNIQUE_COUNT, min_rows, column=str(column.name), min_value=2)


def _infer_median_bounds(column: pd.Series, subsets: list[pd.Series]) -> Expectation | None:
    """Bound the median, which a change of unit moves and a few anomalies do not."""
    values = column.dropna().reset_index(drop=True)
    if len(values) < 20 or values.nunique() < 3:
        return None
    if abs(np.corrcoef(values.rank(), values.index)[0, 1]) > 0.9:
        return None  # A counter or a meter reading eventually exceeds any bound.
    medians = [subset.median() for subset in subsets if subset.count() >= 20]
    for tail_fraction in (0.25, 0.1, 0.01):
        low, high = values.quantile([tail_fraction, 1 - tail_fraction])
        if high > low:
            break
    low = min([low, *medians])
    high = max([high, *medians])
    if high == low:
        return None
    margin = 2 * (high - low)
    low = max(low - margin, low / 3) if low > 0 else low - margin
    high = min(high + margin, high / 3) if high < 0 else high + margin
    digits = 2 - int(np.floor(np.log10(min(margin, abs(low) or margin, abs(high) or margin))))
    return make_expectation(
        EXPECT_MEDIAN_RANGE,
        int(30 * len(column) / len(values)),
        column=str(column.name),
        min_value=round(float(low), digits),
        max_value=round(float(high), digits),
    )


def build_suite(contract: list[Expectation]) -> dict[str, Any]:
    """Return `contract` in the JSON form of a Great Expectations suite."""
    return {"name": "contract", "expectations": contract, "meta": {}}


def read_contract(path: Path) -> list[Expectation]:
    """Return the expectations of the suite at `path`.

    Raises:
        SettingsError: The file is missing, or is not a suite.
    """
    if not path.is_file():
        raise SettingsError(
            f"{path} is missing; `oddmill contract update` infers a new one",
            code="missing_contract",
        )
    try:
        return [
            expectation
            | {
                "kwargs": dict(expectation["kwargs"]),
                "meta": dict(expectation.get("meta") or {}),
                "type": expectation["type"],
            }
            for expectation in json.loads(path.read_bytes())["expectations"]
        ]
    except (KeyError, TypeError) as error:
        raise SettingsError(
            f"{path.name} needs a list `expectations`, each with `type` and `kwargs`",
            code="invalid_contract",
        ) from error
    except ValueError as error:
        raise SettingsError(
            f"{path.name} is not valid JSON: {error}", code="invalid_contract"
        ) from error


def get_active_expectations(contract: list[Expectation], schema: Schema) -> list[Expectation]:
    """Return `contract` without the inferred expectations on columns that `schema` lacks."""
    # The empty name stands for an expectation on the whole table.
    active_columns = {"", *schema.columns, *schema.traits.metadata_columns}
    active = []
    for expectation in contract:
        kwargs = expectation["kwargs"]
        is_inferred = expectation["meta"].get("inferred")
        if is_inferred and expectation["type"] == EXPECT_COLUMN_SET:
            kwargs = kwargs | {"column_set": _get_required_columns(schema)}
            active.append(expectation | {"kwargs": kwargs})
        elif not is_inferred or kwargs.get("column", "") in active_columns:
            active.append(expectation)
    return active


def find_retyped_columns(contract: list[Expectation], schema: Schema) -> list[str]:
    """Return the columns whose type in `schema` differs from that in `contract`."""
    contract_dtypes = {
        expectation["kwargs"].get("column"): expectation["kwargs"].get("type_")
        for expectation in contract
        if expectation["type"] == EXPECT_TYPE
    }
    return [
        name
        for name, kind in schema.features.items()
        if contract_dtypes.get(name, DTYPES[kind]) != DTYPES[kind]
    ]


def format_expectation(expectation: Expectation) -> str:
    """Return `expectation` as an English clause."""
    kwargs = dict(expectation["kwargs"])
    column = kwargs.pop("column", None)
    low = kwargs.get("min_value")
    high = kwargs.get("max_value")
    if low is None:
        bounds = f"at most {high}"
    elif high is None:
        bounds = f"at least {low}"
    else:
        bounds = f"between {low} and {high}"
    descriptions = {
        EXPECT_COLUMN_SET: f"the table has its {len(kwargs.get('column_set') or ())} columns",
        EXPECT_ROW_COUNT: f"the number of rows is {bounds}",
        EXPECT_TYPE: f"is of type {kwargs.get('type_')}",
        EXPECT_NOT_NULL: f"has a value in at least {kwargs.get('mostly', 1):.0%} of rows",
        EXPECT_UNIQUE_COUNT: f"has {bounds} distinct values",
        EXPECT_MEDIAN_RANGE: f"has a median {bounds}",
        EXPECT_VALUE_RANGE: f"is {bounds}",
    }
    arguments = ", ".join(f"{key}={value}" for key, value in kwargs.items())
    text = descriptions.get(expectation["type"], f"{expectation['type']}({arguments})")
    return f"{column!r} {text}" if column else text
