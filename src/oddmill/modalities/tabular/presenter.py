"""Request decoding and the request schema for tables."""

from typing import Any

from oddmill.inference.json_schema import COLUMN_SCHEMAS, make_object_schema
from oddmill.inference.requests import RequestBatch
from oddmill.inference.schema import Schema
from oddmill.inference.scorer import Scorer
from oddmill.modalities.presenter import Presenter
from oddmill.modalities.tabular.requests import parse_request_body

_EXAMPLE_VALUES = {
    "number": 0,
    "boolean": False,
    "category": "text",
    "timestamp": "2025-01-31T12:00:00Z",
}


class TabularPresenter(Presenter):
    request_description = (
        "Score rows sent as a JSON list of records, CSV or Parquet. With ?explain=true, each also"
        " gets the columns behind its score."
    )

    def decode_request(
        self, body: bytes, content_type: str, header: bytes, scorer: Scorer
    ) -> RequestBatch:
        return parse_request_body(body, content_type, scorer.manifest.table)

    def get_request_schema(self, schema: Schema) -> dict[str, Any]:
        record = make_object_schema(
            {name: COLUMN_SCHEMAS[column_type] for name, column_type in schema.features.items()},
            {name: COLUMN_SCHEMAS["category"] for name in (schema.id, schema.per) if name},
        )
        example = {
            name: _EXAMPLE_VALUES[column_type] for name, column_type in schema.features.items()
        }
        return record | {"examples": [example | ({schema.per: "text"} if schema.per else {})]}
