"""Reading a file in chunks gives the same rows as reading it whole, or raises an error."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddmill.dataset import source_sample
from oddmill.dataset.rows import parse_typed_rows
from oddmill.dataset.source import Source
from oddmill.errors import DataError
from oddmill.inference.schema import Schema
from oddmill.io.parse_options import ParseOptions
from oddmill.io.readers import read_chunks
from support import raises_code

COLUMN_TYPES = {"x": "number", "y": "number", "when": "timestamp", "note": "category"}
SCHEMA = Schema(features=COLUMN_TYPES)
NUMBERS = ["7", "", "n/a", "1.234", "1,234", "2.5", "2,5", "1.234,5", "(3)", "12 kg"]
DATES = ["01/02/2024", "01/01/2024", "13/02/2024", "02/13/2024", "2024-03-04", ""]
NOTES = ["plain", "Zürich", '5" pipe', '"two\nlines"', '"a;""b"""', "Total", "too;many"]


def read_typed_rows(path, chunk_bytes=1 << 20, schema=SCHEMA):
    chunks = read_chunks(path, path.name, schema.spelling, schema.columns, chunk_bytes)
    return pd.concat([parse_typed_rows(chunk, schema) for chunk in chunks], ignore_index=True)


def write_file(directory, content, name="t.csv"):
    path = Path(directory, name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def make_column_strategy(cells):
    """Return a strategy for a column with at most three distinct cells, as in real files."""
    return st.lists(st.sampled_from(cells), min_size=1, max_size=3).flatmap(
        lambda choices: st.lists(st.sampled_from(choices), min_size=6, max_size=6)
    )


@settings(max_examples=40)
@given(
    st.tuples(
        make_column_strategy(NUMBERS),
        make_column_strategy(NUMBERS),
        make_column_strategy(DATES),
        make_column_strategy(NOTES),
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([{}, {"decimal": "comma", "dates": "month-first"}]),
    st.integers(40, 90),
)
def test_chunked_read_equals_whole_read(columns, line_ending, encoding, parse_options, chunk_bytes):
    lines = [";".join(row) for row in [COLUMN_TYPES, *zip(*columns, strict=True)]]
    schema = Schema(features=COLUMN_TYPES, spelling={"encoding": "cp1252"} | parse_options)
    with tempfile.TemporaryDirectory() as directory:
        path = write_file(directory, line_ending.join(lines).encode(encoding))
        try:
            expected = read_typed_rows(path, schema=schema)
        except DataError:
            with pytest.raises(DataError):
                read_typed_rows(path, chunk_bytes, schema)
            return
        try:
            pd.testing.assert_frame_equal(read_typed_rows(path, chunk_bytes, schema), expected)
        except DataError as error:
            assert error.code == "inconsistent_decimal_mark"


def test_later_chunk_resolves_ambiguous_formats(tmp_path):
    path = write_file(tmp_path, "x;when\n" + "1.234;01/02/2024\n" * 9 + "2,5;13/02/2024\n")
    rows = read_typed_rows(path, 40)
    assert rows["x"].tolist() == [1234] * 9 + [2.5]
    assert rows["when"][0] == pd.Timestamp("2024-02-01")


@pytest.mark.parametrize(
    ("content", "code", "values"),
    [
        (
            b"x;y\n1.5;1\n" + b"1;1\n" * 20 + b"2,5;1\n" * 2,
            "inconsistent_decimal_mark",
            ["'x'", "point"],
        ),
        (
            b"when;y\n13/02/2024;1\n" + b";1\n" * 20 + b"02/13/2024;1\n",
            "inconsistent_date_order",
            ["'when'"],
        ),
        ("note;y\nä;1\n".encode() + b"a;1\n" * 20 + b"\xe4;1\n", "invalid_encoding", ["utf_8"]),
        (b"note;y\n" + b"a;1\n" * 20 + b'"b;1\nc;1\n"d";1\n', "unclosed_quote", ["b;1"]),
    ],
    ids=["decimal mark", "dates", "encoding", "quote"],
)
def test_contradiction_in_later_chunk_raises(tmp_path, content, code, values):
    with raises_code(code, *values, error_class=DataError):
        read_typed_rows(write_file(tmp_path, content), 30)


def test_key_of_later_records_is_missing_in_earlier_rows(tmp_path):
    records = [{"x": 1.234}] * 5 + [{"x": "2,5", "y": 3}] + [{"x": 4}] * 5
    path = write_file(tmp_path, "\n".join(map(json.dumps, records)), "t.jsonl")
    rows = read_typed_rows(path, 30)
    pd.testing.assert_frame_equal(rows, read_typed_rows(path))
    assert (rows["x"][0], rows["x"][5], rows["y"].count()) == (1.234, 2.5, 1)


def test_null_in_one_parquet_chunk_preserves_column_types(tmp_path):
    frame = pd.DataFrame({"x": [True] * 5 + [None], "note": [2**60 + 1] * 5 + [None]}, dtype=object)
    frame.to_parquet(tmp_path / "t.parquet")
    rows = read_typed_rows(tmp_path / "t.parquet", 32)
    pd.testing.assert_frame_equal(rows, read_typed_rows(tmp_path / "t.parquet"))
    assert (rows["x"].sum(), rows["note"][4]) == (5, str(2**60 + 1))


def test_source_sample_has_first_rows_and_uniform_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(source_sample, "MAX_SAMPLE_CELLS", 1)
    random_values = np.random.default_rng(0).random(60_000)
    pd.DataFrame({"x": range(60_000), "y": random_values}).to_parquet(tmp_path / "t.parquet")
    sample = source_sample.sample_source(
        Source("t.parquet", tmp_path, ParseOptions()), ["t.parquet"]
    )
    assert (sample.row_count, len(sample.uniform_samples[0].frame)) == (60_000, 1_000)
    assert sample.uniform_samples[0].frame["x"].median() == pytest.approx(30_000, rel=0.1)
    assert sample.uniform_samples[0].frame["y"].median() == pytest.approx(0.5, rel=0.1)
    assert sample.tables[0].frame["x"][:20_000].tolist() == list(range(20_000))
