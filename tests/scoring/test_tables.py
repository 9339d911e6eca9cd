"""Scoring tables in chunks."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd

import oddmill
from oddmill.inference.router import ScorerRouter
from oddmill.io import readers
from oddmill.modalities.batch import ScoringOptions
from oddmill.modalities.timeseries import stream_tracker
from oddmill.monitoring.log import PredictionLog
from oddmill.scoring.tables import score_tables
from support import make_clip_table, raises_code, score_dataframe
from support.timeseries import make_pump_series


def set_chunk_size(monkeypatch, size):
    monkeypatch.setattr(readers.read_chunks, "__defaults__", ((), size))


def test_chunks_scored_remotely_match_the_whole_file(project_fixture, tmp_path, monkeypatch):
    def copy_by_pickling(value):
        return pickle.loads(pickle.dumps(value))

    def map_remotely(function, job, chunks):
        return (copy_by_pickling(function(*copy_by_pickling((job, chunk)))) for chunk in chunks)

    frame = make_clip_table(300, 1, intruders=1).drop(columns="clip").astype({"motion": object})
    frame.loc[200, "motion"] = "lots"
    path = tmp_path / "input.csv"
    frame.to_csv(path, index=False)
    router = ScorerRouter(oddmill.load(project_fixture.root), {}, None)
    executor = SimpleNamespace(map=map_remotely)
    whole = score_tables(project_fixture.project, router, path, ScoringOptions(explain=True))
    set_chunk_size(monkeypatch, 1_000)
    chunked = score_tables(
        project_fixture.project, router, path, ScoringOptions(explain=True, executor=executor)
    )
    ids = chunked.frame.pop("prediction_id").dropna()
    pd.testing.assert_frame_equal(
        chunked.frame, whole.frame.drop(columns="prediction_id"), atol=1e-5
    )
    assert chunked.errors == whole.errors
    assert ids.nunique() == 300
    [(block, row_index)] = PredictionLog(project_fixture.project).find_predictions([ids[250]])
    assert block.inputs.get_columns()["motion"][row_index] == frame["motion"][250]


def test_long_sequence_is_scored_in_chunks_only_if_sorted(sequence_project, monkeypatch):
    frame = make_pump_series().sort_values("at")[:300]
    whole = score_dataframe(sequence_project, frame)
    set_chunk_size(monkeypatch, 1_000)
    monkeypatch.setattr(stream_tracker, "MAX_MERGED_CHUNK_CELLS", 400)
    np.testing.assert_allclose(
        score_dataframe(sequence_project, frame)["score"], whole["score"], atol=1e-4
    )
    with raises_code("rows_out_of_order"):
        score_dataframe(sequence_project, frame[::-1])
