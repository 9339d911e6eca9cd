import great_expectations as gx
import numpy as np
import pandas as pd
import pytest

from oddmill.dataset.rows import parse_typed_rows
from oddmill.errors import SettingsError
from oddmill.inference.schema import Schema
from oddmill.io.table import Table
from oddmill.validation.contract import EXPECT_VALUE_RANGE, build_suite, infer_contract
from oddmill.validation.expectations import validate_rows
from support import make_clip_table, raises_code

SCHEMA = Schema(
    features=dict.fromkeys(["motion", "blobs", "active_sec", "brightness"], "number"), label="label"
)


def parse_rows(frame, schema=SCHEMA):
    return parse_typed_rows(Table("batch.csv", frame), schema)


CONTRACT = infer_contract(parse_rows(make_clip_table(500)), SCHEMA)


def validate_frame(frame, contract=CONTRACT):
    return validate_rows(parse_rows(frame), SCHEMA, contract, 0.05)


def extend_contract(expectation_type, **kwargs):
    return [*CONTRACT, {"type": expectation_type, "kwargs": kwargs, "meta": {}}]


def test_the_contract_is_a_suite_that_great_expectations_loads():
    assert len(gx.ExpectationSuite(**build_suite(CONTRACT)).expectations) == len(CONTRACT)


def test_anomalous_rows_are_neither_a_violation_nor_quarantined():
    frame = make_clip_table(200, seed=1, intruders=3)
    frame.loc[:4, "motion"] = [1e9, -5, 0, 3000, np.nan]
    result = validate_frame(frame)
    assert result.violations == []
    assert not result.quarantine_mask.any()


@pytest.mark.parametrize("row_count", [1, 3, 25])
def test_a_small_batch_does_not_fail_by_chance(row_count):
    assert validate_frame(make_clip_table(row_count, seed=2)).violations == []


def test_statistical_expectations_skip_known_anomalies():
    frame = make_clip_table(100).assign(motion=5000.0, label="intrusion")
    assert validate_frame(frame).violations == []


@pytest.mark.parametrize(
    ("corrupt", "code", "values"),
    [
        (lambda frame: frame.drop(columns="blobs"), "missing_column", ["'blobs'"]),
        (lambda frame: frame.assign(blobs=""), "missing_values", ["'blobs'", "100%"]),
        (lambda frame: frame.assign(brightness=55), "constant_column", ["'brightness'"]),
        (
            lambda frame: frame.assign(active_sec=frame["active_sec"] * 1000),
            "median_out_of_range",
            ["'active_sec'"],
        ),
        (
            lambda frame: frame.assign(brightness=frame["brightness"] / 100),
            "median_out_of_range",
            ["'brightness'"],
        ),
        (lambda frame: frame.assign(motion="high"), "quarantine_limit_exceeded", ["200 of 200"]),
    ],
)
def test_a_structural_change_is_a_violation_that_names_its_cause(corrupt, code, values):
    violations = validate_frame(corrupt(make_clip_table(200, seed=3))).violations
    messages = [violation.message for violation in violations if violation.code == code]
    assert any(all(value in message for value in values) for message in messages), violations


def test_a_counter_and_a_per_batch_constant_are_not_constrained():
    schema = Schema(features={"meter": "number", "day": "category"})
    first = pd.DataFrame(
        {"meter": np.arange(400) * 1.5, "day": np.repeat(list("abcdefghijklmnop"), 25)}
    )
    later = pd.DataFrame({"meter": 9000 + np.arange(100) * 1.5, "day": "z"})
    contract = infer_contract(parse_rows(first, schema), schema)
    assert validate_rows(parse_rows(later, schema), schema, contract, 0.05).violations == []


def test_a_row_level_expectation_quarantines_the_rows_that_fail_it():
    frame = make_clip_table(200, seed=4).astype({"motion": object})
    frame.loc[[2, 7, 50], "motion"] = ["?!", -1, -3]
    contract = extend_contract(EXPECT_VALUE_RANGE, column="motion", min_value=0)
    result = validate_frame(frame, contract)
    assert np.flatnonzero(result.quarantine_mask).tolist() == [2, 7, 50]
    assert result.violations == []


def test_an_unknown_expectation_type_is_an_error():
    with raises_code("invalid_contract", "expect_magic", error_class=SettingsError):
        validate_frame(make_clip_table(50), extend_contract("expect_magic"))


def test_an_expectation_on_an_unknown_column_is_a_violation():
    contract = extend_contract(EXPECT_VALUE_RANGE, column="speed", min_value=0)
    [violation] = validate_frame(make_clip_table(50), contract).violations
    assert violation.code == "evaluation_failed"
    assert "'speed'" in violation.message
