import json
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import oddmill
from oddmill.errors import DataError, IntegrityError, StateError
from oddmill.inference.calibration import Calibration
from support import flip_byte, make_clip_table, raises_code, run_command


def make_mixed_table(row_count, seed):
    """Return sales with every column type. Times are from 8:00 to 18:00; price depends on town."""
    rng = np.random.default_rng(seed)
    town = rng.choice(["Oslo", "Rome", "Lima"], row_count)
    hours = 24 * (rng.integers(0, 60, row_count) + 100 * seed) + rng.uniform(8, 18, row_count)
    return pd.DataFrame(
        {
            "town": town,
            "price": (
                pd.Series(town).map({"Oslo": 90, "Rome": 50, "Lima": 10})
                + rng.normal(0, 3, row_count)
            ),
            "items": pd.array(
                np.where(rng.random(row_count) < 0.1, None, rng.poisson(4, row_count)), "Int64"
            ),
            "member": rng.random(row_count) < 0.5,
            "till": [f"t{n}" for n in rng.zipf(1.3, row_count) % 500],
            "at": pd.Timestamp("2024-01-01") + pd.to_timedelta(hours.round(2), "h"),
            "firmware": 3,
            "meter": 1e12 + rng.normal(size=row_count),
        }
    )


@pytest.fixture(scope="module")
def scorer():
    return oddmill.fit(make_mixed_table(4_000, 0), training={"candidates": ["default"]})


@pytest.fixture(scope="module")
def new_rows():
    return make_mixed_table(3_000, 1)


def test_fit_returns_exported_types(scorer):
    assert isinstance(scorer, oddmill.Scorer)
    assert isinstance(scorer.evaluation, oddmill.Evaluation)
    assert isinstance(scorer.evaluation.leaderboard, oddmill.Leaderboard)


def test_result_has_input_index(scorer, new_rows):
    frame = new_rows[:3].set_axis(["c", "a", "a"])
    result = scorer.score(frame)
    assert result.index.equals(frame.index)
    assert result.dtypes.to_dict() == {"score": float, "p_value": float, "is_anomaly": bool}
    assert scorer.score(new_rows[:0]).empty


def test_later_rows_with_unseen_rare_categories_are_not_flagged(scorer, new_rows):
    assert scorer.score(new_rows)["is_anomaly"].mean() < 0.025


def test_score_is_independent_of_batch_and_row_order(scorer, new_rows):
    expected = scorer.score(new_rows)
    pd.testing.assert_frame_equal(
        scorer.score(new_rows.sample(frac=1, random_state=0)).sort_index(), expected, atol=1e-4
    )
    pd.testing.assert_frame_equal(
        pd.concat([scorer.score(new_rows[i : i + 1]) for i in range(30)]), expected[:30], atol=1e-4
    )


def test_score_ignores_dtype_column_order_case_and_extra_columns(scorer, new_rows):
    variant = (
        new_rows.astype("str")
        .iloc[:, ::-1]
        .assign(extra="x", town=new_rows["town"].str.upper())
        .rename(columns=str.title)
    )
    pd.testing.assert_frame_equal(scorer.score(variant), scorer.score(new_rows))


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("town", "Bern"),
        ("firmware", 4),
        ("price", np.nan),
        ("price", 1e300),
        ("meter", 1e12 + 30),
        ("at", pd.Timestamp("2024-06-01 02:00")),
    ],
)
def test_novel_value_increases_score_and_is_top_attribution(scorer, new_rows, column, value):
    normal_rows = new_rows[:40]
    anomalous_rows = normal_rows.assign(**{column: value})
    assert (scorer.score(anomalous_rows)["score"] > scorer.score(normal_rows)["score"]).mean() > 0.9
    attributions = scorer.explain(anomalous_rows).groupby(level=0).head(1)
    assert (attributions["column"] == column).mean() > 0.8


def test_expected_value_depends_on_other_columns(scorer, new_rows):
    rows = new_rows[new_rows["town"] == "Oslo"][:20].assign(price=30.0)
    attributions = scorer.explain(rows, top=1)
    prices = attributions[attributions["column"] == "price"]
    assert attributions.index.equals(rows.index)
    assert (attributions["contribution"] > 0).all()
    assert len(prices) >= 16
    assert (prices["seen"] == 30).all()
    assert np.median(prices["expected"]) == pytest.approx(90, abs=4)


def test_contextual_anomaly_is_flagged_despite_high_cardinality_column(scorer, new_rows):
    assert (
        scorer.score(new_rows[new_rows["town"] == "Oslo"].assign(price=50.0))["is_anomaly"].mean()
        > 0.75
    )


def test_wide_table_attributes_several_columns():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 40))).add_prefix("x")
    attributions = oddmill.fit(frame, training={"candidates": ["knn"]}).explain(
        frame[:1].assign(x7=30.0, x31=-15.0)
    )
    assert attributions["column"].tolist()[:2] == ["x7", "x31"]
    assert attributions["expected"][:2].abs().max() < 1.5


@pytest.mark.parametrize(
    ("corrupt", "code", "values"),
    [
        (lambda frame: frame.drop(columns="price"), "missing_column", ["'price'"]),
        (
            lambda frame: frame.assign(price=["5", "cheap"]),
            "invalid_value",
            ["row 1", "'price'", "'cheap'"],
        ),
        (lambda frame: frame.assign(price=[np.inf, 1]), "invalid_value", ["row 0", "'price'"]),
        (
            lambda frame: frame.assign(member=["maybe", "no"]),
            "invalid_value",
            ["'member'", "'maybe'"],
        ),
    ],
)
def test_error_names_invalid_row_and_column(scorer, new_rows, corrupt, code, values):
    with raises_code(code, *values, error_class=DataError):
        scorer.score(corrupt(new_rows[:2]))


def test_saved_scorer_gives_same_scores_without_torch(scorer, new_rows, tmp_path):
    scorer.save(tmp_path / "model")
    new_rows.to_parquet(tmp_path / "rows.parquet")
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "sklearn", "scipy", "mlflow"]))
import oddmill, pandas
rows = pandas.read_parquet("rows.parquet")
scorer = oddmill.load("model")
scorer.explain(rows[:2])
scorer.score(rows).to_parquet("out.parquet")
"""
    run_command("-c", script, program="python", cwd=tmp_path)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), scorer.score(new_rows))
    assert {file.name for file in (tmp_path / "model").iterdir()} == {
        "manifest.json",
        "score.onnx",
        "peers.onnx",
    }


def test_scorer_is_picklable(scorer, new_rows):
    assert pickle.loads(pickle.dumps(scorer)).score(new_rows[:5]).equals(scorer.score(new_rows[:5]))


def test_load_rejects_altered_graph_and_newer_format(scorer, tmp_path):
    scorer.save(tmp_path)
    flip_byte(tmp_path / "score.onnx", 5_000)
    with raises_code("altered_file", "score.onnx", error_class=IntegrityError):
        oddmill.load(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format": 99, "new": 1}))
    with raises_code("unsupported_format_version", "format 99", error_class=StateError):
        oddmill.load(tmp_path)


def test_save_rejects_directory_with_other_files(scorer, tmp_path):
    make_clip_table(5).to_json(tmp_path / "manifest.json")
    with raises_code("directory_not_empty", tmp_path, error_class=StateError):
        scorer.save(tmp_path)


@given(st.lists(st.integers(-20, 20), min_size=1, max_size=40), st.integers(-25, 25))
def test_p_value_is_conformal(calibration_scores, score):
    [p_value] = Calibration(scores=sorted(calibration_scores)).compute_p_values(np.array([score]))
    assert p_value == (1 + sum(value >= score for value in calibration_scores)) / (
        len(calibration_scores) + 1
    )
