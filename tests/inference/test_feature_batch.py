import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddmill.errors import DataError
from oddmill.inference.feature_batch import FeatureBatch, parse_cells, parse_frame
from oddmill.inference.parsing import parse_columns
from oddmill.inference.schema import Schema
from oddmill.io.numbers import parse_numbers
from oddmill.io.strings import parse_labels
from oddmill.io.timestamps import parse_timestamps
from support import raises_code


def parse_number_column(texts, separator=","):
    return parse_numbers({"x": pd.Series(texts, dtype="str")}, None, separator)["x"]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8))
def test_any_float_round_trips(values):
    np.testing.assert_array_equal(parse_number_column([repr(value) for value in values])[0], values)


@given(
    st.lists(st.integers(-(10**12), 10**12), min_size=1, max_size=8),
    st.sampled_from([",.", ".,", " ,", "'.", "\u00a0,"]),
)
def test_grouped_numbers_parse_in_all_locales(cents, marks):
    texts = [f"{amount / 100:,.2f}".translate(str.maketrans(",.", marks)) for amount in cents]
    np.testing.assert_allclose(parse_number_column(texts, ";")[0], np.array(cents) / 100)


def test_single_decimal_comma_invalidates_only_its_row():
    values, is_invalid = parse_number_column(["1.5", "2.25", "12,5", "1.125"])
    assert is_invalid.tolist() == [False, False, True, False]
    assert values[3] == 1.125


def test_point_before_three_digits_is_ambiguous_with_semicolon_separator():
    assert parse_number_column(["12.000", "7"])[0].tolist() == [12, 7]
    with raises_code("ambiguous_decimal_mark", "`decimal`", error_class=DataError):
        parse_number_column(["12.000", "7"], ";")


@pytest.mark.parametrize(
    "cell",
    [
        "2024-03-15T12:00:00",
        "2024-03-15 13:00+01:00",
        "2024/03/15 12:00",
        "15.03.2024 12:00",
        "3/15/2024 12:00 PM",
        "15 Mar 2024 12:00",
        45366.5,
        1710504000,
        1710504000000,
    ],
)
def test_timestamp_formats_give_same_instant(cell):
    assert parse_timestamps("t", pd.Series([cell]), None)[0].tolist() == [1710504000]


def test_nonexistent_date_is_invalid():
    column = pd.Series(["2024-02-30", "soon", "", "2024-02-03"])
    _, is_invalid = parse_timestamps("t", column, None)
    assert is_invalid.tolist() == [True, True, False, False]


def test_category_is_independent_of_dtype():
    schema = Schema(features={"c": "category"})
    for column in ([3, 4], [3.0, 4.0], ["3", " 4.0"], pd.Categorical([3, 4])):
        batch = parse_frame(pd.DataFrame({"c": column}), schema)
        assert batch.non_numeric_columns["c"].tolist() == ["3", "4"]


def test_durations_parse_as_seconds():
    frame = pd.DataFrame({"took": pd.to_timedelta([1.5, None, 90], "s")})
    for variant in (frame, frame.astype(object)):
        np.testing.assert_array_equal(
            parse_frame(variant, Schema(features={"took": "number"})).numeric_values[:, 0],
            [1.5, np.nan, 90],
        )


def test_labels_parse_as_unknown_normal_or_anomaly_type():
    labels = parse_labels(pd.Series(["0", "False", "", "1", "Scan"]), None)
    assert labels.tolist() == ["", "", None, "1", "scan"]
    assert parse_labels(pd.Series([1.0, -1.0, np.nan]), "1").tolist() == ["", "-1", None]
    assert parse_labels(pd.Series(["None", "dos"]), "none").tolist() == ["", "dos"]


@given(
    st.lists(
        st.tuples(
            st.sampled_from([1.5, 3, -200, None, float("nan")]),
            st.sampled_from(["a", " B", "", 7, 7.0, "-200", None, True]),
            st.sampled_from([True, "no", 0, None, "n/a", -200]),
            st.sampled_from(
                ["2024-03-15", "2024-03-15T12:00:00.25+01:00", pd.Timestamp(0), pd.NaT, None]
            ),
        ),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([(), ("-200",)]),
)
def test_fast_path_matches_full_parser(rows, missing):
    column_types = {"x": "number", "c": "category", "b": "boolean", "t": "timestamp"}
    schema = Schema(features=column_types, spelling={"missing": missing})
    cells = np.array(rows, object)
    expected = FeatureBatch(
        schema, *parse_columns(cells, dict(zip(column_types, range(4), strict=True)), schema, None)
    )
    actual = parse_cells(tuple(column_types), cells, schema)
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())
    assert actual.errors == expected.errors


def test_small_and_large_frames_parse_equally():
    schema = Schema(features={"x": "number", "c": "category", "b": "boolean"})
    small = pd.DataFrame(
        {"c": ["a", None, "B "], "x": pd.array([1, None, 3], "Int64"), "b": ["Yes", "no", None]}
    )
    large = parse_frame(pd.concat([small] * 20_000), schema).take(slice(3)).to_frame()
    pd.testing.assert_frame_equal(parse_frame(small, schema).to_frame(), large)
