"""An image project: training, batch scoring, serving and audits."""

import base64
import json
import re
import shutil
import subprocess
import sys
import zipfile
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import oddmill
from oddmill.audit.bundle import export_bundle, verify_bundle
from oddmill.audit.reproduce import reproduce_version
from oddmill.audit.verify import verify_project
from oddmill.dataset.rows import BLOB, LABEL
from oddmill.errors import DataError, IntegrityError
from oddmill.pipeline.contract_update import update_contract
from oddmill.registry.batches import read_admitted_data, read_batch_checks
from oddmill.registry.garbage_collection import delete_garbage, find_garbage
from oddmill.registry.retention import retire_version
from support import flip_byte, raises_code, run_scoring_server, wait_until
from support.images import HOLE_POSITION, encode_image_bytes, make_plate_image, write_plate_images


def get_cached_feature_inodes(fixture):
    return {path: path.stat().st_ino for path in fixture.project.paths.cache.glob("*-*/*.npy")}


def read_admitted_rows(fixture):
    project = fixture.project
    return pd.concat(project.partition_store.read_admitted(read_admitted_data(project)))


def test_first_run_quarantines_evaluates_and_records_the_backbone(image_project_template, backbone):
    fixture = image_project_template
    output = (fixture.root / "said.txt").read_text()
    version = fixture.versions.get_version(1)
    assert "157 images" in output
    assert len(read_admitted_rows(fixture)) == 157
    assert re.search(r"AUROC\D+100\.0\D+35\D+12\b", output)
    [quarantine] = (fixture.root / "reports/quarantine").iterdir()
    assert pd.read_csv(quarantine)["path"].tolist() == ["train/good/broken.png"]
    assert version.read_record("evaluation")["trained_rows"] == 110
    lineage = fixture.run_cli("lineage").stdout
    assert str(backbone) in lineage
    assert version.load_scorer().manifest.backbone.sha256 in lineage


def test_scoring_a_directory_writes_heat_maps_and_reports_unreadable_files(image_project, tmp_path):
    directory = write_plate_images(tmp_path / "incoming", [900], tmp_path / "incoming/masks")
    make_plate_image(901).save(directory / "900.jpg", quality=98)
    (directory / "=cut.jpg").write_bytes(encode_image_bytes(make_plate_image(902), "JPEG")[:-900])
    result = image_project.run_cli(
        "score", directory, "--heatmaps", tmp_path / "heat", "--explain", expect=1
    )
    assert "=cut.jpg" in result.stderr
    scores = pd.read_csv(StringIO(result.stdout), index_col="path")
    assert scores.index.tolist() == ["900.jpg", "900.png", "'=cut.jpg"]
    assert scores["is_anomaly"].iloc[:2].tolist() == [False, True]
    assert np.isnan(scores["score"].iloc[2])

    source = make_plate_image(900, hole=True)
    row = scores.loc["900.png"]
    centre = [(row.left + row.right) / 2, (row.top + row.bottom) / 2]
    np.testing.assert_allclose(np.divide(centre, source.size), HOLE_POSITION, atol=0.13)
    overlay = Image.open(tmp_path / "heat/900.png.png")
    assert overlay.size == source.size
    tint_centroid = np.argwhere(np.abs(np.int16(overlay) - np.int16(source)).max(axis=2) > 40).mean(
        axis=0
    )
    np.testing.assert_allclose(tint_centroid[::-1] / source.size, HOLE_POSITION, atol=0.13)
    overlapping_result = image_project.run_cli(
        "score", directory, "--heatmaps", directory / "heat", expect=1
    )
    assert overlapping_result.error_code == "output_overlaps_input"


def test_every_input_type_gives_the_same_score(image_project_template, tmp_path):
    scorer = oddmill.load(image_project_template.root)
    image = make_plate_image(7, hole=True)
    path = tmp_path / "7.png"
    image.save(path)
    expected = scorer.score(path)["score"].item()
    for inputs in (
        [make_plate_image(8), image],
        encode_image_bytes(image, "BMP"),
        np.asarray(image),
        pd.DataFrame({"path": [path]}),
        tmp_path,
    ):
        assert scorer.score(inputs)["score"].iloc[-1] == expected
    with raises_code("unreadable_file", "gone.png", error_class=DataError):
        scorer.score(tmp_path / "gone.png")

    program = (
        "import base64, sys; sys.modules['torch'] = sys.modules['oddmill'] = None\n"
        "import mlflow, pandas\n"
        "model = mlflow.pyfunc.load_model(sys.argv[1])\n"
        "content = open(sys.argv[2], 'rb').read()\n"
        "rows = pandas.DataFrame({'image': [base64.b64encode(content).decode()]})\n"
        "print(model.predict(rows)['score'].item())"
    )
    model = shutil.copytree(
        image_project_template.versions.get_version(1).directory, tmp_path / "model"
    )
    output = subprocess.check_output([sys.executable, "-c", program, model, path], text=True)
    assert float(output) == expected


@pytest.mark.long
def test_server_scores_uploads_and_their_labels_reach_the_next_run(image_project, tmp_path):
    normal = encode_image_bytes(make_plate_image(901))
    defective = encode_image_bytes(make_plate_image(900, hole=True))
    expected = oddmill.load(image_project.root).score([normal, defective])["score"].tolist()
    with run_scoring_server(image_project) as client:
        files = [("file", ("train/good/1.png", normal)), ("file", ("train/good/2.png", defective))]
        predictions = client.post("/score?explain=true", files=files).json()["predictions"]
        assert [p["score"] for p in predictions] == expected
        assert (predictions[1]["id"], predictions[1]["reasons"][0]["column"]) == (
            "train/good/2.png",
            "region",
        )
        single_response = client.post(
            "/score", content=defective, headers={"content-type": "image/png"}
        )
        assert single_response.json()["predictions"][0]["score"] == expected[1]
        records = {"dataframe_records": [{"image": base64.b64encode(defective).decode()}]}
        assert client.post("/invocations", json=records).json()["predictions"][0]["is_anomaly"]

        path = str(image_project.source_directory / "train/good/1.png")
        for request, status, code, value in (
            ({"json": [{"image": path}]}, 422, "invalid_base64", "base64"),
            ({"files": {"file": ("half.png", defective[:300])}}, 422, "corrupt_file", "half.png"),
            (
                {"content": b"a,b", "headers": {"content-type": "text/csv"}},
                415,
                "unsupported_media_type",
                "Content-Type",
            ),
            (
                {"content": b"x", "headers": {"content-type": "multipart/form-data"}},
                400,
                "invalid_form",
                "form",
            ),
            ({"json": ["AAAA"] * 257}, 413, "limit_exceeded", "256"),
        ):
            response = client.post("/score", **request)
            assert (response.status_code, response.json()["code"]) == (status, code)
            assert value in response.json()["message"]
        assert "multipart/form-data" in client.get("/openapi.json").text
        assert "base64" in client.get("/docs").text
        wait_until(lambda: len(list(image_project.root.glob("predictions/files/*/*"))) == 2)

    lineage = image_project.run_cli_json("lineage", "--prediction", predictions[1]["prediction_id"])
    assert lineage["prediction"]["id"] == "train/good/2.png"
    (tmp_path / "a.csv").write_text(
        f"prediction_id,label\n{predictions[1]['prediction_id']},hole\n"
    )
    (tmp_path / "b.csv").write_text("path,label\ntrain/good/5.png,normal\n")
    for name in ("a.csv", "b.csv"):
        image_project.run_cli("label", tmp_path / name)
    shutil.rmtree(image_project.root / "predictions")
    image_project.update_settings(training={"methods": {"occl": {"steps": 4}}})
    image_project.run_pipeline()
    rows = read_admitted_rows(image_project)
    labelled = rows.dropna(subset=LABEL)
    assert labelled[["path", LABEL]].to_numpy().tolist() == [
        ["train/good/5.png", ""],
        ["train/good/2.png", "hole"],
    ]
    assert (rows["path"] == "train/good/2.png").sum() == 2
    evaluation = image_project.versions.get_version(2).read_record("evaluation")
    assert "occl+gmm" in [result["name"] for result in evaluation["leaderboard"]["standings"]]


def test_retraining_embeds_only_new_images_and_an_incident_is_held(image_project, tmp_path):
    before = get_cached_feature_inodes(image_project)
    write_plate_images(image_project.source_directory / "train/good", range(500, 506))
    assert "evaluate" in image_project.run_pipeline()
    after = get_cached_feature_inodes(image_project)
    digests = set(read_admitted_rows(image_project)["sha256"])
    recomputed_digests = {path.stem for path in after if before.get(path) != after[path]}
    assert len(recomputed_digests & digests) == 6
    assert image_project.last_verdict["evidence"]["labels"]["anomalies"] == 12
    assert image_project.ledger_state.champion == 2

    write_plate_images(
        image_project.source_directory / "train/good", range(600, 625), tmp_path / "masks"
    )
    assert "evaluate" not in image_project.run_pipeline()
    assert read_batch_checks(image_project.project)[-1].status == "held"


def test_dark_images_violate_the_contract_until_it_is_updated(image_project):
    for seed in range(500, 525):
        make_plate_image(seed).point(lambda value: value // 8).save(
            image_project.source_directory / f"train/good/{seed}.png"
        )
    with raises_code("contract_violation", "'brightness'", error_class=DataError):
        image_project.run_pipeline()
    assert any("'brightness'" in change for change in update_contract(image_project.project, ""))
    image_project.run_pipeline()
    assert read_batch_checks(image_project.project)[-1].status == "held"


@pytest.mark.long
def test_version_is_reproduced_exported_and_verified_without_its_source(image_project, tmp_path):
    shutil.rmtree(image_project.source_directory)
    assert reproduce_version(image_project.versions, 1)["identical"]
    export_bundle(image_project.versions, 1, tmp_path / "bundle.zip", with_rows=True)
    assert verify_bundle(tmp_path / "bundle.zip", []).problems == []
    [archive] = image_project.project.paths.batches.glob("*.zip")
    with zipfile.ZipFile(tmp_path / "bundle.zip") as bundle:
        assert bundle.read(f"data/{archive.name}") == archive.read_bytes()
        assert (
            archive.name
            in json.loads(bundle.read("lineage.json"))["data"]["partitions"][0]["packs"]
        )

    flip_byte(archive, 500)
    [problem] = verify_project(image_project.project).problems
    assert f"{archive} " in problem
    rows = read_admitted_rows(image_project)
    with raises_code("altered_file", error_class=IntegrityError):
        rows[BLOB].iloc[0].open()


@pytest.mark.long
def test_garbage_collection_deletes_images_that_no_version_needs(image_project):
    [old_archive] = image_project.project.paths.batches.glob("*.zip")
    shutil.rmtree(image_project.source_directory)
    write_plate_images(image_project.source_directory, range(500, 545))
    image_project.run_pipeline()
    image_project.run_cli("promote", 2, "--reason", "new images")
    assert not any(old_archive in item.paths for item in find_garbage(image_project.versions))
    retire_version(image_project.versions, 1, "replaced")
    delete_garbage(image_project.versions, find_garbage(image_project.versions))
    assert not old_archive.exists()
    assert verify_project(image_project.project).problems == []
