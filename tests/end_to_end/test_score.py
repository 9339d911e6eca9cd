import io

import numpy as np
import pandas as pd
import pytest

import oddmill
from support import make_clip_table, run_command


def run_score_command(fixture, *arguments, **options):
    return pd.read_csv(
        io.StringIO(fixture.run_cli("score", *arguments, **options).stdout), dtype={"clip": str}
    )


def test_every_input_format_yields_one_output_row_per_input_row(project_fixture, tmp_path):
    frame = (
        make_clip_table(50, 1, intruders=1)
        .assign(clip=lambda rows: rows["clip"].map("{:03}".format), extra="x")
        .astype({"blobs": "Int64"})
    )
    frame.loc[3, "blobs"] = None
    (tmp_path / "in").mkdir()
    frame.to_csv(tmp_path / "in/a.csv", sep=";", decimal=",", index=False)
    frame.iloc[:, ::-1].to_parquet(tmp_path / "in/b.parquet")
    frame.to_json(tmp_path / "in/c.jsonl", orient="records", lines=True)
    result = run_score_command(project_fixture, tmp_path / "in")
    expected = oddmill.load(project_fixture.root).score(frame)
    assert result.columns.tolist() == [
        "file",
        "clip",
        "score",
        "p_value",
        "is_anomaly",
        "model_version",
        "prediction_id",
    ]
    assert result["clip"].tolist() == frame["clip"].tolist() * 3
    assert set(result["model_version"]) == {1}
    np.testing.assert_allclose(result["score"], np.tile(expected["score"], 3), atol=1e-5)


def test_explain_and_version_options(project_with_three_versions, tmp_path):
    make_clip_table(20, intruders=1).to_csv(tmp_path / "in.csv", index=False)
    project_with_three_versions.run_cli(
        "score", tmp_path / "in.csv", "--explain", "--version", 2, "-o", tmp_path / "out.parquet"
    )
    result = pd.read_parquet(tmp_path / "out.parquet")
    assert result.iloc[-1][["reason_1", "seen_1", "model_version"]].tolist() == ["blobs", "1", 2]
    assert result["reason_1"].notna().equals(result["is_anomaly"].astype(bool))


def test_unparsable_row_is_reported_and_has_a_missing_score(project_fixture, tmp_path):
    (tmp_path / "in.csv").write_text(
        "clip,motion,blobs,active_sec,brightness\n1,50,5,15,55\n2,lots,5,15,55\n3,50\n4,50,5,15,55\n"
    )
    result = project_fixture.run_cli("score", tmp_path / "in.csv", expect=1)
    assert "in.csv, row 3, column 'motion': 'lots'" in result.stderr
    assert "in.csv, row 4" in result.stderr
    assert pd.read_csv(io.StringIO(result.stdout))["score"].isna().tolist() == [
        False,
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("arguments", "exit_status", "code", "values"),
    [
        (["score", "absent.csv"], 1, "missing_source", ["absent.csv"]),
        (["score", "short.csv"], 1, "missing_column", ["short.csv", "'blobs'"]),
        (["score", "short.csv", "-o", "short.csv"], 1, "output_overlaps_input", ["short.csv"]),
        (["score", "short.csv", "--version", "9"], 1, "unknown_version", ["version 9", " 1"]),
        (["-C", ".", "status"], 1, "no_project", ["oddmill.yaml"]),
        (["rollback"], 2, None, ["--reason"]),
        (["trian"], 2, None, ["trian"]),
    ],
)
def test_usage_error_has_its_exit_status_and_code(
    one_version_template, tmp_path, arguments, exit_status, code, values
):
    make_clip_table(3).drop(columns="blobs").to_csv(tmp_path / "short.csv", index=False)
    result = run_command(
        "-C", one_version_template.root, *arguments, cwd=tmp_path, expect=exit_status
    )
    assert result.error_code == code
    assert all(value in result.stderr for value in values), result.stderr


def test_mlflow_client_loads_the_champion_without_oddmill_or_torch(project_fixture, tmp_path):
    project_fixture.run_pipeline()
    frame = make_clip_table(30, intruders=1).astype({"blobs": "Int64"})
    frame.loc[0, "blobs"] = None
    frame.to_parquet(tmp_path / "in.parquet")
    script = (
        "import sys; sys.modules.update(oddmill=None, torch=None); import mlflow, pandas;"
        "model = mlflow.pyfunc.load_model('models:/clips@champion');"
        "model.predict(pandas.read_parquet('in.parquet')).to_parquet('out.parquet')"
    )
    options = {
        "program": "python",
        "cwd": tmp_path,
        "MLFLOW_TRACKING_URI": project_fixture.run_cli_json("status")["tracking_uri"],
    }
    run_command("-c", script, **options)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "out.parquet"), oddmill.load(project_fixture.root).score(frame)
    )
    project_fixture.run_cli("verify")
    model_directory = project_fixture.versions.get_version(1).directory
    assert not [
        file for file in model_directory.rglob("*") if file.suffix in (".pkl", ".pickle", ".pt")
    ]
    (model_directory / "artifacts/scorer/manifest.json").write_text("{}")
    with pytest.raises(AssertionError, match=r"IntegrityError: .*manifest\.json"):
        run_command("-c", script, **options)
