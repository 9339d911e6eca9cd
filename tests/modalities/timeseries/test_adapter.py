"""Inference of order, series and splits for time series."""

import numpy as np
import pandas as pd
import pytest

import oddmill
from oddmill.dataset.config_inference import infer_config
from oddmill.dataset.ingestion import ingest_in_memory
from oddmill.dataset.rows import SPLIT_KEY, build_stream, parse_typed_rows
from oddmill.errors import DataError, SettingsError
from oddmill.io.table import Table
from oddmill.training.splits import Sample, split_sample
from support import raises_code
from support.timeseries import make_pump_series

DATA_CONFIG = {"time": "at", "series": "pump"}


def infer_frame_config(frame, **data):
    return infer_config([Table("t", frame)], {"data": data})


def test_order_is_inferred_unless_data_ordered_is_set():
    single_series = make_pump_series(names=["a"]).drop(columns="pump")
    assert infer_frame_config(single_series, time="at").settings.data.ordered
    assert "flow" in infer_frame_config(single_series, time="at").order_reason
    assert not infer_frame_config(single_series, time="at", ordered=False).settings.data.ordered
    shuffled = single_series.sample(frac=1, random_state=0).assign(
        at=single_series["at"].to_numpy()
    )
    assert infer_frame_config(shuffled, time="at").settings.data_schema.modality == "table"
    assert "`series`" in infer_frame_config(make_pump_series(), time="at").order_reason
    with raises_code("invalid_setting", "data.ordered", "data.time", error_class=SettingsError):
        infer_frame_config(single_series, ordered=True)


def test_numeric_time_column_is_not_a_feature():
    frame = make_pump_series(names=["a"]).drop(columns="pump").assign(at=10 * np.arange(300))
    for ordered in (True, False):
        schema = infer_frame_config(frame, time="at", ordered=ordered).settings.data_schema
        assert list(schema.model_input_schema.features) == ["flow", "power"]


def test_files_that_overlap_in_time_are_separate_series():
    schema = infer_frame_config(make_pump_series(), **DATA_CONFIG).settings.data_schema

    def count_series(*starts):
        files = [Table(str(n), make_pump_series(50, start=start)) for n, start in enumerate(starts)]
        rows = pd.concat([parse_typed_rows(table, schema) for table in files], ignore_index=True)
        return len(set(build_stream(rows, schema).series_ids))

    assert (count_series(0, 50), count_series(0, 20)) == (2, 4)


@pytest.mark.parametrize("steps", [200, 5_000])
def test_splits_are_contiguous_blocks_with_a_gap_around_held_out_rows(steps):
    frame = make_pump_series(steps)
    schema = infer_frame_config(frame, **DATA_CONFIG).settings.data_schema
    rows = ingest_in_memory(Table("t", frame), schema, 0)
    assert (rows[rows["pump"] == "a"][SPLIT_KEY].diff() != 0).sum() < steps / 16
    sample = Sample.from_frame(rows, schema)
    split = split_sample(sample, 50_000, 0)
    columns = sample.feature_batch.non_numeric_columns
    positions = columns["at"] / 60 + 1e6 * (columns["pump"] == "a")
    pairs = list(split.folds)
    if split.calibration_indices is not None:
        pairs.append((split.final_train_indices, split.calibration_indices))
    for train, held_out in pairs:
        assert np.abs(positions[train][:, None] - positions[held_out]).min() > 16


def test_fit_rejects_a_series_shorter_than_two_windows():
    with raises_code("too_few_rows", 64, 30, error_class=DataError):
        oddmill.fit(make_pump_series(15), **DATA_CONFIG)
