"""The Python interface of the time series scorer."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oddmill
from oddmill.errors import DataError, StaleStateError
from support import raises_code
from support.timeseries import inject_anomaly, make_pump_series

DATA_CONFIG = {"time": "at", "series": "pump"}
NEW_ROWS = make_pump_series(60, seed=1, start=1_000).drop(index=[10, 12, *range(40, 70)])


@pytest.fixture(scope="module")
def scorer():
    return oddmill.fit(make_pump_series(), training={"budget": 0.1}, **DATA_CONFIG)


@settings(max_examples=15)
@given(st.lists(st.integers(0, len(NEW_ROWS)), max_size=6))
def test_score_stream_matches_score_for_any_chunking(scorer, split_indices):
    state = None
    chunks = []
    for start, stop in zip(
        [0, *sorted(split_indices)], [*sorted(split_indices), None], strict=True
    ):
        chunk, state = scorer.score_stream(NEW_ROWS.iloc[start:stop], state)
        chunks.append(chunk)
        state = json.loads(json.dumps(state, allow_nan=False))
    columns = ["score", "uncertainty"]
    pd.testing.assert_frame_equal(
        pd.concat(chunks)[columns], scorer.score(NEW_ROWS)[columns], atol=1e-4
    )


def test_scores_are_independent_of_row_order_and_other_series(scorer):
    expected = scorer.score(NEW_ROWS)["score"]
    for subset in (NEW_ROWS.sample(frac=1, random_state=0), NEW_ROWS[NEW_ROWS["pump"] == "b"]):
        np.testing.assert_allclose(scorer.score(subset)["score"], expected[subset.index], atol=1e-4)


def test_first_row_is_scored_without_history(scorer):
    first = NEW_ROWS.iloc[:1]
    assert not scorer.score(first.assign(flow=50, power=20))["is_anomaly"].item()
    assert scorer.score(first.assign(flow=90))["is_anomaly"].item()
    with raises_code("invalid_value", "'at'", error_class=DataError):
        scorer.score(first.assign(at=None))


def test_score_stream_rejects_stale_or_malformed_state_and_earlier_rows(scorer):
    state = scorer.score_stream(NEW_ROWS)[1]
    with raises_code("stale_stream_state", error_class=StaleStateError):
        scorer.with_false_alarm_rate(0.1).score_stream(make_pump_series(5, start=2_000), state)
    with raises_code("rows_out_of_order", error_class=DataError):
        scorer.score_stream(NEW_ROWS.iloc[:5], state)
    for malformed in ([], state | {"rows": {}}, state | {"rows": state["rows"] | {"flow": ["1"]}}):
        with raises_code("invalid_stream_state", error_class=DataError):
            scorer.score_stream(make_pump_series(5, start=2_000), malformed)


def test_in_range_anomaly_is_one_event_attributed_to_its_column(scorer):
    frame, rows = inject_anomaly(make_pump_series(200, seed=2, start=1_000), "power", 100, 115, 2.0)
    event = scorer.events(frame).sort_values("alarms").iloc[-1]
    assert (event["pump"], event["start"]) == ("a", frame.loc[rows[0], "at"])
    assert event["end"] >= frame.loc[rows[-1], "at"]
    assert scorer.explain(frame, top=1).loc[rows[0], "column"] == "power"


def test_forecast_is_in_the_units_of_the_columns(scorer):
    frame = make_pump_series(500, seed=3)
    forecast = scorer.forecast(frame)
    assert 0.85 < frame["flow"].between(forecast["flow_low"], forecast["flow_high"]).mean() < 0.95
    # The expected log likelihood of the true model, whose standard deviations are 1 and 0.3.
    optimum = -np.log(2 * np.pi * np.e * 0.3)
    assert optimum - 0.8 < forecast["log_likelihood"].mean() < optimum + 0.05
