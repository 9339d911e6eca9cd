"""The OpenAPI specification of the scoring server, with the champion's input columns."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

import oddmill
from oddmill.inference.json_schema import make_array_schema, make_object_schema
from oddmill.inference.requests import (
    BINARY_MEDIA_TYPE,
    CSV_MEDIA_TYPE,
    JSON_MEDIA_TYPE,
    MULTIPART_MEDIA_TYPE,
    PARQUET_MEDIA_TYPE,
)
from oddmill.inference.scorer import Scorer
from oddmill.io.http import MAX_ROWS
from oddmill.modality import DEFAULT_MODALITY, get_modality
from oddmill.serving.responses import (
    ErrorResponse,
    HealthResponse,
    InvocationsResponse,
    ScoreResponse,
)

_REFERENCE_TEMPLATE = "#/components/schemas/{model}"
_RESPONSE_MODELS = (ScoreResponse, InvocationsResponse, HealthResponse, ErrorResponse)
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_RECORDS_SCHEMA = make_array_schema({"$ref": _REFERENCE_TEMPLATE.format(model="Record")}) | {
    "maxItems": MAX_ROWS
}
_EXPLAIN_PARAMETER = {"name": "explain", "in": "query", "schema": {"type": "boolean"}}
_SEGMENT_PARAMETER = {"name": "per", "in": "query", "schema": {"type": "string"}}


def build_openapi_spec(scorer: Scorer | None, requires_token: bool) -> dict[str, Any]:
    """Return the specification for the champion `scorer`, which is None if there is none yet."""
    schema = scorer.manifest.table if scorer else None
    modality = get_modality(schema.modality if schema else DEFAULT_MODALITY)
    presenter = modality.get_presenter()
    modality_fields = dict(presenter.response_fields)
    accepts_files = schema is not None and schema.traits.is_file_backed
    segment_parameters = [_SEGMENT_PARAMETER] if schema and schema.per else []

    score_body_schema = _RECORDS_SCHEMA
    if modality.traits.is_ordered:
        stateful_schema = make_object_schema({"inputs": _RECORDS_SCHEMA}, modality_fields)
        score_body_schema = {"anyOf": [_RECORDS_SCHEMA, stateful_schema]}
    health_content = _make_json_content(HealthResponse)
    paths = {
        "/score": _make_post_operation(
            presenter.request_description,
            [_EXPLAIN_PARAMETER, *segment_parameters],
            _make_request_body(score_body_schema, accepts_files),
            ScoreResponse,
        ),
        "/invocations": _make_post_operation(
            "Score rows, with the request and response formats of MLflow's scoring server.",
            segment_parameters,
            _make_request_body(_make_mlflow_body_schema(), accepts_files),
            InvocationsResponse,
        ),
        "/health": _make_get_operation(
            "The status of the server, the model version, and any error.", health_content
        ),
        "/ping": _make_get_operation("An alias of /health.", health_content),
        "/version": _make_get_operation(
            "The version of MLflow that registered the model.", {"text/plain": {}}
        ),
        "/metrics": _make_get_operation("Metrics in Prometheus format.", {"text/plain": {}}),
    }

    schemas = _generate_response_schemas()
    schemas[ScoreResponse.__name__]["properties"] |= modality_fields
    schemas["Record"] = presenter.get_request_schema(schema) if schema else make_object_schema({})
    description = f"Serving version {scorer.version}." if scorer else "There is no champion yet."
    spec: dict[str, Any] = {
        "openapi": "3.1.0",
        "info": {"title": "oddmill", "version": oddmill.__version__, "description": description},
        "paths": paths,
        "components": {"schemas": schemas},
    }
    if requires_token:
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        spec["security"] = [{"token": []}]
    return spec


def _generate_response_schemas() -> dict[str, Any]:
    """Return the JSON schema of each response model and each nested model, by class name."""
    _, document = models_json_schema(
        [(model, "serialization") for model in _RESPONSE_MODELS], ref_template=_REFERENCE_TEMPLATE
    )
    return dict(document["$defs"])


def _make_mlflow_body_schema() -> dict[str, Any]:
    split_schema = make_object_schema(
        {
            "columns": make_array_schema({"type": "string"}),
            "data": make_array_schema({"type": "array"}),
        }
    )
    record_formats = [
        make_object_schema({name: _RECORDS_SCHEMA})
        for name in ("dataframe_records", "instances", "inputs")
    ]
    return {"anyOf": [make_object_schema({"dataframe_split": split_schema}), *record_formats]}


def _make_request_body(json_schema: dict[str, Any], accepts_files: bool) -> dict[str, Any]:
    schemas = {JSON_MEDIA_TYPE: json_schema}
    if accepts_files:
        multipart_schema = make_object_schema({"file": make_array_schema(_BINARY_SCHEMA)})
        schemas |= {BINARY_MEDIA_TYPE: _BINARY_SCHEMA, MULTIPART_MEDIA_TYPE: multipart_schema}
    else:
        schemas |= {CSV_MEDIA_TYPE: {"type": "string"}, PARQUET_MEDIA_TYPE: _BINARY_SCHEMA}
    content = {media_type: {"schema": schema} for media_type, schema in schemas.items()}
    return {"required": True, "content": content}


def _make_json_content(model: type[BaseModel]) -> dict[str, Any]:
    return {JSON_MEDIA_TYPE: {"schema": {"$ref": _REFERENCE_TEMPLATE.format(model=model.__name__)}}}


def _make_responses(success_content: dict[str, Any]) -> dict[str, Any]:
    return {
        "200": {"description": "Success.", "content": success_content},
        "4XX": {
            "description": "The request is invalid.",
            "content": _make_json_content(ErrorResponse),
        },
        "503": {"description": "The server is overloaded or unavailable."},
    }


def _make_get_operation(summary: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"get": {"summary": summary, "responses": _make_responses(content)}}


def _make_post_operation(
    summary: str,
    parameters: list[Any],
    request_body: dict[str, Any],
    response_model: type[BaseModel],
) -> dict[str, Any]:
    return {
        "post": {
            "summary": summary,
            "parameters": parameters,
            "requestBody": request_body,
            "responses": _make_responses(_make_json_content(response_model)),
        }
    }
