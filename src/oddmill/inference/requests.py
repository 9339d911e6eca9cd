"""Parses JSON request bodies, including the formats of MLflow."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.schema import Schema
from oddmill.io.http import MAX_CELLS, MAX_ROWS, HTTPError

JSON_MEDIA_TYPE = "application/json"
CSV_MEDIA_TYPE = "text/csv"
PARQUET_MEDIA_TYPE = "application/vnd.apache.parquet"
MULTIPART_MEDIA_TYPE = "multipart/form-data"
BINARY_MEDIA_TYPE = "application/octet-stream"
MLFLOW_INPUT_FORMATS = ("dataframe_records", "dataframe_split", "instances", "inputs")


@dataclass(slots=True)
class RequestBatch:
    """The parsed rows of a request.

    Attributes:
        values: The typed features.
        ids: The id of each row.
        state: The stream state that the request contains, if any.
        segments: Each row's value of the `per` column, if the rows have it.
        response_fields: Further fields for the response.
    """

    values: FeatureBatch
    ids: list[str | None]
    state: Any = None
    segments: list[str | None] | None = None
    response_fields: dict[str, Any] | None = None

    def take(self, indices: list[int]) -> RequestBatch:
        """Return the values and ids of the rows at `indices`."""
        return RequestBatch(
            self.values.take(np.array(indices, int)), [self.ids[index] for index in indices]
        )


def check_request_size(row_count: int, column_count: int) -> None:
    """Raise an `HTTPError` (413) if a table of this size exceeds the limits of a request."""
    if row_count > MAX_ROWS or row_count * column_count > MAX_CELLS:
        raise HTTPError(
            413,
            f"a request may contain at most {MAX_ROWS:,} rows and {MAX_CELLS:,} values",
            code="limit_exceeded",
        )


def parse_json(body: bytes) -> Any:
    """Parse `body`. Raises `HTTPError` if it is invalid or contains too many values."""
    if len(body) > MAX_CELLS:
        # Counted before parsing, since each value takes far more memory than its text.
        check_request_size(
            0 if body.count(b",") + body.count(b"[") < 2 * MAX_CELLS else MAX_ROWS + 1, 1
        )
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        return _parse_json_with_nan(body, error)


def extract_records(parsed: Any, schema: Schema) -> list[Any]:
    """Return the records in `parsed`: a list of records, one record or an MLflow input format.

    The features of `schema` name the values of rows that are lists.

    Raises:
        HTTPError: `parsed` has none of these structures.
    """
    if type(parsed) is list:
        return parsed
    if type(parsed) is not dict:
        raise HTTPError(400, "the body must be a list of records", code="invalid_body")
    input_formats = [
        input_format
        for input_format in MLFLOW_INPUT_FORMATS
        if input_format in parsed and input_format not in schema.features
    ]
    if len(input_formats) > 1:
        raise HTTPError(
            400,
            f"the body must contain only one of {', '.join(MLFLOW_INPUT_FORMATS)}",
            code="invalid_body",
        )
    return (
        _convert_mlflow_input(input_formats[0], parsed[input_formats[0]], schema)
        if input_formats
        else [parsed]
    )


def _parse_json_with_nan(body: bytes, error: Exception) -> Any:
    """Python's `json`, and so MLflow's clients, write a missing value as NaN, which is not JSON."""
    try:
        if b"NaN" in body:
            return orjson.loads(
                orjson.dumps(
                    json.loads(
                        body,
                        parse_constant=lambda constant: None if constant == "NaN" else constant,
                    )
                )
            )
    except ValueError, TypeError, RecursionError:
        pass
    raise HTTPError(400, f"the body is not valid JSON: {error}", code="invalid_json")


def _convert_mlflow_input(input_format: str, data: Any, schema: Schema) -> list[Any]:
    names: Any = list(schema.features)
    if input_format == "dataframe_split" and type(data) is dict:
        names = data.get("columns") or names
        data = data.get("data")
    elif type(data) is dict:
        if not any(type(column) is list for column in data.values()):
            return [data]
        if len({len(column) if type(column) is list else -1 for column in data.values()}) > 1:
            raise HTTPError(
                400,
                f"the columns of {input_format} must be lists of equal length",
                code="invalid_body",
            )
        return [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    if (
        type(data) is not list
        or type(names) is not list
        or not all(type(name) in (str, int) for name in names)
    ):
        raise HTTPError(
            400,
            f"{input_format} must contain a list of rows, and `columns` a list of names",
            code="invalid_body",
        )
    if len(set(names)) < len(names):
        raise HTTPError(400, "`columns` names a column twice", code="duplicate_column")
    for index, row in enumerate(data):
        if type(row) is list and len(row) != len(names):
            raise HTTPError(
                422,
                f"expected {len(names)} values, got {len(row)}",
                index,
                code="invalid_row_length",
            )
    return [
        dict(zip(map(str, names), row, strict=True)) if type(row) is list else row for row in data
    ]
