"""Tables that exceed one chunk, partition or training sample. The tests lower those limits."""

import shutil
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

from oddmill.dataset import ingestion, store
from oddmill.dataset.rows import (
    BATCH_INDEX,
    DIGEST,
    FILE,
    IS_MODEL_SELECTED,
    LABEL,
    SPLIT,
    SPLIT_KEY,
    Split,
    load_feature_batch,
)
from oddmill.dataset.snapshot import AdmittedBatch, AdmittedDataset, read_partition_index
from oddmill.dataset.store import PartitionStore
from oddmill.io import digest_cache, readers
from oddmill.io.table import Table
from oddmill.labeling.store import record_labels
from oddmill.modalities.timeseries.segments import sample_contiguous_segments
from oddmill.pipeline.run import PipelineRun
from oddmill.pipeline.stages.ingest import ingest
from oddmill.registry.batches import read_batch_checks, read_latest_snapshot
from oddmill.settings import validate_settings
from oddmill.training import sampling
from support import ProjectFixture, make_clip_table, raises_code


def set_chunk_size(monkeypatch, size):
    monkeypatch.setattr(readers.read_chunks, "__defaults__", ((), size))


def ingest_rows(fixture):
    run = PipelineRun(fixture.project)
    ingest(run.project, run.source, run.dvc)
    batches = read_latest_snapshot(fixture.project).batches
    return pd.concat([fixture.project.partition_store.read_batch(batch) for batch in batches])


def make_duplicate_rows(row_count, seed):
    """Return rows without an id column, with many duplicates."""
    return pd.DataFrame(
        np.random.default_rng(seed).integers(0, 9, (row_count, 2)), columns=["a", "b"]
    )


def test_stored_rows_do_not_depend_on_the_chunk_size(tmp_path, monkeypatch):
    monkeypatch.setattr(ingestion, "PARTITION_CELLS", 1)
    whole = ProjectFixture.from_frame(tmp_path / "whole", make_duplicate_rows(2_500, 0))
    chunked = whole.copy_to(tmp_path / "chunked")
    ingest_rows(whole)
    set_chunk_size(monkeypatch, 1_500)
    ingest_rows(chunked)
    partitions = read_partition_index(whole.project.paths.batches)
    assert [partition.rows for partition in partitions] == [1_000, 1_000, 500]
    assert read_latest_snapshot(chunked.project) == read_latest_snapshot(whole.project)


def test_incremental_ingestion_reads_only_new_files_and_matches_a_full_one(tmp_path, monkeypatch):
    fixture = ProjectFixture.from_frame(tmp_path / "project", make_duplicate_rows(1_200, 0))
    ingest_rows(fixture)
    fixture.add_source_file(make_duplicate_rows(500, 1))
    reference = fixture.copy_to(tmp_path / "reference")
    reference.project.paths.snapshot_file.unlink()
    expected = ingest_rows(reference)
    read_names = []
    read_chunks = readers.read_chunks

    def record_read(path, name, *args):
        read_names.append(name)
        return read_chunks(path, name, *args)

    monkeypatch.setattr(readers, "read_chunks", record_read)
    pd.testing.assert_frame_equal(ingest_rows(fixture), expected)
    assert read_names == ["night-02.csv"]
    assert expected[SPLIT_KEY].is_unique

    (fixture.source_directory / "night-01.csv").rename(fixture.source_directory / "night-09.csv")
    pd.testing.assert_frame_equal(ingest_rows(fixture), expected)
    (fixture.source_directory / "night-09.csv").unlink()
    assert set(ingest_rows(fixture)[FILE]) == {"night-02.csv"}
    assert read_names[1:] == ["night-09.csv"]


def test_unmatched_labeled_row_is_stored_until_a_batch_contains_it(tmp_path):
    fixture = ProjectFixture.from_frame(tmp_path, make_clip_table(1_200), id="clip")
    later_rows = make_clip_table(50, 1, 5_000)
    labeled_row = later_rows[:1].astype({"clip": "str", "blobs": float})
    record_labels(
        fixture.project, labeled_row.assign(**{LABEL: "intruder", IS_MODEL_SELECTED: True}), "seen"
    )
    counts = []
    for frame in (None, later_rows, make_clip_table(50, 2, 6_000)):
        if frame is not None:
            fixture.add_source_file(frame)
        rows = ingest_rows(fixture)
        counts.append((len(rows), rows[LABEL].count()))
    assert counts == [(1_201, 1), (1_250, 1), (1_300, 1)]


def test_digest_cache_detects_a_change_that_preserves_size_and_mtime(tmp_path, monkeypatch):
    monkeypatch.setattr(digest_cache, "_COARSEST_CLOCK_NS", 0)
    path = tmp_path / "file"
    hash_file = Mock(wraps=digest_cache.hash_file)
    monkeypatch.setattr(digest_cache, "hash_file", hash_file)
    path.write_text("one")
    shutil.copy2(path, tmp_path / "times")
    first = digest_cache.hash_file_cached(path, tmp_path)
    assert digest_cache.hash_file_cached(path, tmp_path) == first
    assert hash_file.call_count == 1
    initial_ctime = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == initial_ctime:
        path.write_text("two")
        shutil.copystat(tmp_path / "times", path)
    assert digest_cache.hash_file_cached(path, tmp_path) != first


def test_large_batch_is_sampled_for_statistics_but_row_rules_check_every_row(
    project_fixture, monkeypatch
):
    monkeypatch.setattr(store, "SAMPLE_ROWS", 200)
    monkeypatch.setattr(ingestion, "PARTITION_CELLS", 1)
    contract = project_fixture.project.paths.contract_file.read_text()
    expectation = '{"type": "expect_column_values_to_be_unique", "kwargs": {"column": "clip"}},'
    project_fixture.project.paths.contract_file.write_text(
        contract.replace("[", f"[{expectation}", 1)
    )
    frame = make_clip_table(2_100, 1, 5_000).astype({"motion": object})
    frame.loc[2_050, "clip"] = 5_000
    frame.loc[1_500, "motion"] = "lots"
    project_fixture.add_source_file(frame.assign(brightness=100 * frame["brightness"]))
    with raises_code("contract_violation", "'brightness'", "median"):
        project_fixture.run_pipeline()
    quarantined = pd.read_csv(
        project_fixture.root
        / f"reports/quarantine/{read_batch_checks(project_fixture.project)[1].id}.csv"
    )
    assert quarantined["row"].tolist() == [2, 1_502, 2_052]


@pytest.fixture(scope="module")
def large_dataset(tmp_path_factory):
    """Three batches of 30,000 rows in three segments, with a common and a rare type of anomaly."""
    data = {"id": "clip", "label": "kind", "per": "site"}
    columns = {"motion": "number", "blobs": "number"}
    settings = validate_settings({"data": data, "columns": columns, "training": {"max_rows": 100}})
    directory = tmp_path_factory.mktemp("batches")
    partition_store = PartitionStore(directory / "batches", directory / "cache")
    batches = []
    for index in range(3):
        frame = make_clip_table(30_000, index, 30_000 * index).assign(kind=None, site="large")
        frame.loc[:14_000, "kind"] = "common"
        frame.loc[:2, "kind"] = "rare"
        frame.loc[29_800:, "site"] = "small"
        frame.loc[29_900:, "site"] = None
        rows = ingestion.ingest_in_memory(Table("night", frame), settings.data_schema, 0)
        part = partition_store.write_partition(rows, None).model_dump() | {"kept": [(0, len(rows))]}
        batches.append(AdmittedBatch(id=part["batch"], origin="night", parts=[part]))
    return partition_store, batches, settings


def get_sorted_digests(rows):
    return sorted(zip(rows[DIGEST], rows[BATCH_INDEX], strict=True))


def test_sample_is_bounded_keeps_rare_anomalies_and_reads_only_the_new_batch(
    large_dataset, monkeypatch
):
    partition_store, batches, settings = large_dataset
    dataset = AdmittedDataset(batches=batches, drawn=True)
    full_sample = sampling.load_training_rows(
        PartitionStore(partition_store.directory), dataset, settings
    )
    normal = full_sample[full_sample["kind"].isna()]
    assert normal[SPLIT].value_counts()[[Split.TRAIN, Split.SELECT]].tolist() == [20_000, 3_333]
    assert (full_sample["kind"] == "rare").sum() == 9
    assert (full_sample["kind"] == "common").sum() < 36_000
    assert normal[normal[SPLIT] == Split.TRAIN][BATCH_INDEX].value_counts().min() > 6_000

    sampling.load_training_rows(
        partition_store, AdmittedDataset(batches=batches[::2], drawn=True), settings
    )
    read_partition = Mock(wraps=partition_store.read_partition)
    monkeypatch.setattr(partition_store, "read_partition", read_partition)
    assert get_sorted_digests(
        sampling.load_training_rows(partition_store, dataset, settings)
    ) == get_sorted_digests(full_sample)
    assert [call.args[0].batch for call in read_partition.call_args_list] == [batches[1].id]
    assert (
        len(
            sampling.load_training_rows(partition_store, AdmittedDataset(batches=batches), settings)
        )
        == 90_000
    )


def test_segment_sample_equals_the_sample_of_that_segment_alone(large_dataset, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_BUCKET_CELLS", 20_000)
    partition_store, batches, settings = large_dataset
    dataset = AdmittedDataset(batches=batches, drawn=True)
    assert sampling.count_rows_by_segment(partition_store, dataset, settings) == {
        "": 300,
        "large": 89_400,
        "small": 300,
    }
    samples = dict(sampling.load_training_rows_by_segment(partition_store, dataset, settings))
    frames = partition_store.read_admitted(dataset)
    expected = sampling.sample_training_rows(
        pd.concat(frame[frame["site"] == "large"] for frame in frames), settings
    )
    assert sorted(samples["large"][DIGEST]) == sorted(expected[DIGEST])
    assert len(expected) < 80_000
    assert [len(rows) for rows in sampling.group_by_batch(samples["small"])] == [100] * 3
    assert samples[""]["site"].isna().all()


def test_long_sequence_is_sampled_in_contiguous_segments():
    data = {"time": "step", "ordered": True, "label": "kind"}
    schema = validate_settings(
        {"data": data, "columns": {"step": "number", "x": "number"}}
    ).data_schema
    frame = pd.DataFrame({"step": np.arange(60_000), "x": 1.5, "kind": None})
    frame.loc[777, "kind"] = "leak"
    rows = ingestion.ingest_in_memory(Table("t", frame.sample(frac=1, random_state=0)), schema, 0)
    rows[BATCH_INDEX] = (rows["step"] >= 55_000).astype(int)
    sample = sample_contiguous_segments(
        lambda _: iter([rows[:9_000], rows[9_000:]]), schema, 16_000
    )
    stream = load_feature_batch(sample, schema).source_refs.stream
    assert 16_000 <= len(sample) < 21_000
    assert "leak" in set(sample["kind"])
    assert sample[BATCH_INDEX].any()
    assert (stream.get_windows(1).get_row_indices() >= 0).all(axis=1).mean() > 0.97
