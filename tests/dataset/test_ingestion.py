import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddmill.dataset.ingestion import store_new_rows
from oddmill.dataset.rows import SPLIT, Split, parse_typed_rows
from oddmill.dataset.snapshot import read_partition_index
from oddmill.dataset.staging import StagingArea
from oddmill.dataset.store import PartitionStore
from oddmill.inference.schema import Schema
from oddmill.io.table import Table
from support import make_clip_table

FEATURES = dict.fromkeys(["motion", "blobs", "active_sec", "brightness"], "number")


class DatasetFixture:
    def __init__(self, directory, **schema_fields):
        self.store = PartitionStore(directory)
        self.schema = Schema(**{"features": FEATURES} | schema_fields)
        self.batches = []

    def ingest_frames(self, *frames):
        """Ingest a source that consists of `frames`, and return the rows of the new snapshot."""
        staged = StagingArea(self.schema, self.store.directory)
        for index, frame in enumerate(frames):
            table = Table(f"{index}.csv", frame)
            staged.add_table(table.name, [parse_typed_rows(table, self.schema)])
        self.batches, _ = store_new_rows(self.store, staged, self.batches)
        rows = [self.store.read_batch(batch).assign(batch=batch.id) for batch in self.batches]
        return pd.concat(rows, ignore_index=True)


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=12), min_size=1, max_size=4))
def test_the_snapshot_always_contains_exactly_the_source_rows(source_states):
    with tempfile.TemporaryDirectory() as directory:
        dataset = DatasetFixture(Path(directory), features={"x": "number"})
        for values in source_states:
            rows = dataset.ingest_frames(pd.DataFrame({"x": values}))
            assert sorted(rows["x"]) == sorted(values)


def test_only_new_rows_are_stored_and_a_reordered_source_changes_nothing(tmp_path):
    dataset = DatasetFixture(tmp_path)
    frame = make_clip_table(300)
    dataset.ingest_frames(frame[:200])
    dataset.ingest_frames(frame)
    assert [batch.row_count for batch in dataset.batches] == [200, 100]
    previous_batches = dataset.batches
    dataset.ingest_frames(frame.sample(frac=1, random_state=0))
    assert dataset.batches == previous_batches
    dataset.ingest_frames(frame[50:])
    assert [batch.row_count for batch in dataset.batches] == [150, 100]
    assert len(read_partition_index(tmp_path)) == 2


@pytest.mark.parametrize("change", ["label", "new column", "dropped column"])
def test_a_modified_row_keeps_its_batch_and_split(tmp_path, change):
    dataset = DatasetFixture(tmp_path, label="label")
    frame = make_clip_table(1_500).assign(label=None, speed=np.arange(1_500.0))
    dataset.ingest_frames(frame[:1_200])
    before = dataset.ingest_frames(frame)
    if change == "label":
        frame.loc[::7, "label"] = "intruder"
    elif change == "new column":
        dataset.schema = Schema(features=FEATURES | {"speed": "number"}, label="label")
    else:
        dataset.schema = Schema(features=dict(list(FEATURES.items())[:3]), label="label")
    after = dataset.ingest_frames(frame)
    columns = ["motion", "blobs", "active_sec", "batch", SPLIT]
    expected = sorted(map(tuple, before[columns].to_numpy()))
    assert sorted(map(tuple, after[columns].to_numpy())) == expected
    assert len(read_partition_index(tmp_path)) > 2


def test_a_group_has_one_split_across_batches(tmp_path):
    dataset = DatasetFixture(tmp_path, group="camera")
    frame = make_clip_table(3_000).assign(camera=np.arange(3_000) % 100)
    dataset.ingest_frames(frame[:60])
    rows = dataset.ingest_frames(frame)
    assert rows.groupby("camera")[SPLIT].nunique().max() == 1
    assert rows[SPLIT].nunique() == 4


def test_duplicates_of_a_row_are_distributed_over_all_splits(tmp_path):
    rows = DatasetFixture(tmp_path).ingest_frames(pd.concat([make_clip_table(1)] * 4_000))
    fractions = rows[SPLIT].value_counts(normalize=True)
    np.testing.assert_allclose(fractions[list(Split)], [0.65, 0.1, 0.15, 0.1], atol=0.03)


def test_a_small_dataset_has_no_gate_rows_until_a_second_batch(tmp_path):
    dataset = DatasetFixture(tmp_path)
    rows = dataset.ingest_frames(make_clip_table(200))
    assert not (rows[SPLIT] == Split.GATE).any()
    rows = dataset.ingest_frames(make_clip_table(200), make_clip_table(200, seed=1))
    assert (rows[SPLIT] == Split.GATE).sum() > 40
