"""The responses of one scoring server to valid and invalid requests."""

import json
import socket
import time

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

import oddmill
from oddmill.io.http import MAX_BODY_BYTES, MAX_ROWS
from oddmill.serving.docs_page import render_docs_page
from oddmill.serving.openapi import build_openapi_spec
from support import make_clip_table, run_command, run_scoring_server, wait_until

CLIPS = make_clip_table(20, 1, intruders=1)
CLIPS_WITH_MISSING_VALUE = CLIPS[:3].assign(motion=[np.nan, 50, 60])
RECORDS = CLIPS.to_dict("records")
VALID_RECORD = RECORDS[0]
PARQUET_MEDIA_TYPE = "application/vnd.apache.parquet"


@pytest.fixture(scope="module")
def served_project(one_version_template, tmp_path_factory):
    return one_version_template.copy_to(tmp_path_factory.mktemp("served") / "project")


@pytest.fixture(scope="module")
def client(served_project):
    with run_scoring_server(served_project, PYTHONPROFILEIMPORTTIME="1") as client:
        yield client


def post_body(client, body, content_type="application/json", path="/score"):
    return client.post(path, content=body, headers={"Content-Type": content_type})


def start_upload(client, content_length, partial_body=b""):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20)
    connection.sendall(
        b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        b"Content-Length: %d\r\n\r\n%s" % (content_length, partial_body)
    )
    return connection


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/json", json.dumps(RECORDS)),
        (
            "application/json; charset=utf-8",
            CLIPS.rename(columns=str.upper).astype(str).assign(extra=1).to_json(orient="records"),
        ),
        ("text/csv", CLIPS.to_csv(index=False, sep=";", decimal=",")),
        (PARQUET_MEDIA_TYPE, CLIPS.to_parquet()),
    ],
    ids=["json", "json strings", "csv", "parquet"],
)
def test_every_format_gives_the_scorers_predictions(client, served_project, content_type, body):
    result = post_body(client, body, content_type).json()
    predictions = pd.DataFrame(result["predictions"])
    expected = oddmill.load(served_project.root).score(CLIPS)
    pd.testing.assert_frame_equal(predictions[list(expected)], expected, atol=1e-5)
    assert result["model_version"] == 1
    assert predictions["prediction_id"].is_unique
    assert predictions["id"].tolist() == CLIPS["clip"].astype(str).tolist()


def test_explanations_are_returned_only_on_request(client):
    [default] = client.post("/score", json=RECORDS[-1:]).json()["predictions"]
    [explained] = client.post("/score?explain=true", json=RECORDS[-1:]).json()["predictions"]
    assert "reasons" not in default
    assert explained["reasons"][0]["column"] == "blobs"


@pytest.mark.parametrize(
    "payload",
    [
        {"dataframe_split": CLIPS_WITH_MISSING_VALUE.to_dict("split")},
        {"dataframe_records": CLIPS_WITH_MISSING_VALUE.to_dict("records"), "params": {}},
        {"instances": CLIPS_WITH_MISSING_VALUE.to_dict("records")},
        {"inputs": CLIPS_WITH_MISSING_VALUE.to_dict("list")},
    ],
    ids=lambda payload: next(iter(payload)),
)
def test_invocations_matches_mlflows_scoring_server(client, served_project, payload):
    import mlflow
    from mlflow.pyfunc.scoring_server import invocations

    body = json.dumps(payload)
    model = mlflow.pyfunc.load_model(str(served_project.versions.get_version(1).directory))
    expected = json.loads(invocations(body, "application/json", model, None).response)
    response = post_body(client, body, path="/invocations")
    assert response.json() == expected
    assert response.headers["x-model-version"] == "1"


def test_mlflows_client_is_compatible(client):
    import mlflow
    from mlflow.pyfunc.scoring_server.client import ScoringServerClient

    mlflow_client = ScoringServerClient("127.0.0.1", client.base_url.port)
    mlflow_client.ping()
    assert mlflow_client.get_version() == mlflow.__version__
    assert mlflow_client.invoke(CLIPS).get_predictions()["is_anomaly"].iloc[-1]


INVALID_BODIES = {
    "string": (json.dumps([VALID_RECORD, VALID_RECORD | {"blobs": "many"}]), 422, 1, "blobs"),
    "missing field": (json.dumps([VALID_RECORD, VALID_RECORD, {"motion": 1}]), 422, 2, "blobs"),
    "list": (json.dumps([VALID_RECORD | {"motion": [1, 2]}]), 422, 0, "motion"),
    "boolean": (json.dumps([VALID_RECORD | {"motion": True}]), 422, 0, "motion"),
    "object as id": (json.dumps([VALID_RECORD | {"clip": {"a": 1}}]), 422, 0, "clip"),
    "scalar as record": (json.dumps([VALID_RECORD, 7]), 422, 1, None),
    "nested": ('{"a":' * 50 + "1" + "}" * 50, 422, 0, None),
    "deeply nested": ("[" * 100_000, 400, None, None),
    "empty": ("", 400, None, None),
    "too many rows": ("[" + ",".join(["{}"] * (MAX_ROWS + 1)) + "]", 413, None, None),
}


@pytest.mark.parametrize("name", INVALID_BODIES)
def test_invalid_json_is_rejected_with_its_row_and_field(client, name):
    body, status, row, field = INVALID_BODIES[name]
    response = post_body(client, body)
    error = response.json()
    assert (response.status_code, error["row"], error["field"]) == (status, row, field)
    assert error["code"]


def test_invalid_table_is_rejected(client):
    csv_body = "motion,blobs,active_sec,brightness\n1,2,3,4\n1,2,soon,4\n"
    error = post_body(client, csv_body, "text/csv").json()
    assert (error["code"], error["row"], error["field"]) == ("invalid_value", 1, "active_sec")
    assert error["message"].startswith("row 1, field 'active_sec': ")
    assert "'soon'" in error["message"]
    parquet_body = pd.DataFrame({"motion": np.zeros(3_000_000)}).to_parquet()
    assert len(parquet_body) < 50_000
    assert post_body(client, parquet_body, PARQUET_MEDIA_TYPE).status_code == 413
    assert post_body(client, csv_body, "text/plain").status_code == 415


def test_unknown_path_method_or_query_is_rejected_with_a_code(client):
    assert client.get("/unknown").json()["code"] == "unknown_path"
    response = client.get("/score")
    assert (response.json()["code"], response.headers["allow"]) == ("method_not_allowed", "POST")
    assert client.post("/score?explain=maybe", json=RECORDS).json()["code"] == "invalid_query"


def test_oversized_body_is_rejected_before_it_is_sent(client):
    with start_upload(client, MAX_BODY_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)


def test_overload_is_rejected_until_it_ends(client):
    def post_and_get_rejection():
        response = client.post("/score", json=[VALID_RECORD])
        return response if response.status_code == 503 else None

    uploads = [start_upload(client, MAX_BODY_BYTES, b" " * (MAX_BODY_BYTES - 1)) for _ in range(2)]
    # A request that arrived before their last bytes would cause an upload to be rejected instead.
    time.sleep(1)
    rejection = wait_until(post_and_get_rejection)
    assert rejection.json()["code"] == "overloaded"
    assert rejection.headers["retry-after"]
    assert client.get("/health").status_code == 200
    for upload in uploads:
        upload.close()
    wait_until(lambda: client.post("/score", json=[VALID_RECORD]).status_code == 200)


def test_foreign_host_header_is_rejected(client):
    response = client.post("/score", json=[VALID_RECORD], headers={"Host": "rebound.example"})
    assert (response.status_code, response.json()["code"]) == (403, "host_not_allowed")


def test_metrics_count_rows_and_alarms(client):
    def read_metrics():
        families = text_string_to_metric_families(client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return np.array(
            [
                sum(sample.value for sample in samples if sample.name == f"oddmill_{name}")
                for name in ("rows_total", "alarms_total", "model_version")
            ]
        )

    before = read_metrics()
    client.post("/score", json=[VALID_RECORD, RECORDS[-1]])
    assert (read_metrics() - before).tolist() == [2, 1, 0]
    assert before[2] == 1


def test_schemathesis_finds_no_server_error_or_schema_violation(client, tmp_path):
    checks = [
        "not_a_server_error",
        "response_schema_conformance",
        "content_type_conformance",
        "status_code_conformance",
    ]
    options = ["--checks", ",".join(checks), "--max-examples", 40, "--seed", 0]
    options += ["--phases", "examples,coverage,fuzzing"]
    run_command(
        "run", client.base_url.join("/openapi.json"), *options, program="schemathesis", cwd=tmp_path
    )
    assert "active_sec" in client.get("/docs").text


def test_docs_page_escapes_column_names():
    spec = build_openapi_spec(None, requires_token=False)
    spec["components"]["schemas"]["Record"] |= {
        "properties": {"<column>": {"type": ["number", "null"]}},
        "examples": [{"<column>": 1}],
    }
    page = render_docs_page(spec)
    assert page.count("&lt;column&gt;") == 2
    assert "<column>" not in page


def test_server_imports_no_training_or_platform_library(client):
    client.post("/score?explain=true", json=[VALID_RECORD])
    imported = {
        line.rpartition("|")[2].strip().partition(".")[0]
        for line in client.process.log.read_text().splitlines()
    }
    assert "onnxruntime" in imported
    assert imported.isdisjoint({"torch", "prefect", "mlflow", "dvc", "sklearn", "scipy"})


def test_port_in_use_is_not_shared(client, served_project):
    result = served_project.run_cli("serve", "--port", client.base_url.port, expect=1)
    assert result.error_code == "port_unavailable"
    assert str(client.base_url.port) in result.stderr
