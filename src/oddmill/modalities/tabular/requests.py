"""Parses the body of a scoring request into typed rows."""

from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from oddmill.errors import DataError
from oddmill.inference.feature_batch import parse_cells, parse_frame
from oddmill.inference.requests import (
    CSV_MEDIA_TYPE,
    JSON_MEDIA_TYPE,
    MLFLOW_INPUT_FORMATS,
    PARQUET_MEDIA_TYPE,
    RequestBatch,
    check_request_size,
    extract_records,
    parse_json,
)
from oddmill.inference.schema import Schema
from oddmill.io.columns import find_column_indices
from oddmill.io.http import MAX_DEPTH, MAX_ROWS, HTTPError
from oddmill.io.strings import cell_to_text, normalize_category

_TABLE_FORMATS = {
    CSV_MEDIA_TYPE: "csv",
    "text/tab-separated-values": "csv",
    PARQUET_MEDIA_TYPE: "parquet",
}
_MAX_UNCOMPRESSED_BYTES = 256 << 20


def parse_request_body(body: bytes, content_type: str, schema: Schema) -> RequestBatch:
    """Parse a JSON, CSV or Parquet `body` into rows of `schema`.

    Raises:
        HTTPError: `content_type` is unsupported, or the body is too large or invalid.
    """
    try:
        if content_type == JSON_MEDIA_TYPE:
            document = parse_json(body)
            state = _get_stream_state(document) if schema.traits.is_ordered else None
            batch = _parse_records(extract_records(document, schema), schema)
            batch.state = state
        elif content_type in _TABLE_FORMATS:
            batch = _parse_table(body, _TABLE_FORMATS[content_type], schema)
        else:
            raise HTTPError(
                415,
                f"the Content-Type must be {JSON_MEDIA_TYPE}, {CSV_MEDIA_TYPE}"
                f" or {PARQUET_MEDIA_TYPE}",
                code="unsupported_media_type",
            )
    except DataError as error:
        raise HTTPError(422, str(error), code=error.code) from None
    if batch.values.errors:
        row = min(batch.values.errors)
        field, reason = batch.values.errors[row]
        raise HTTPError(422, reason, row, field, code="invalid_value")
    return batch


def _get_stream_state(document: Any) -> Any:
    """Return the stream state of an MLflow envelope. In a bare record, `state` is a column."""
    is_envelope = type(document) is dict and any(
        format_name in document for format_name in MLFLOW_INPUT_FORMATS
    )
    return document.get("state") if is_envelope else None


def _parse_records(records: list[Any], schema: Schema) -> RequestBatch:
    names = schema.feature_names
    check_request_size(len(records), len(names))
    # The repeated name makes the result a tuple even if there is only one feature.
    get_cells = itemgetter(*names, names[0])
    try:
        flat_cells = list(chain.from_iterable(map(get_cells, records)))
        segments = [record[schema.per] for record in records] if schema.per else None
    except KeyError, TypeError:
        records = [
            _normalize_record(record, schema, row_index) for row_index, record in enumerate(records)
        ]
        flat_cells = list(chain.from_iterable(map(get_cells, records)))
        segments = (
            [record[schema.per] for record in records]
            if all(schema.per in record for record in records)
            else None
        )
    cells = np.fromiter(flat_cells, object, len(flat_cells)).reshape(len(records), len(names) + 1)[
        :, :-1
    ]
    ids = [record.get(schema.id) for record in records]
    # Parsing rejects a list or an object in other columns, but would convert it to text in these.
    text_columns = {
        name: cells[:, names.index(name)].tolist() for name in schema.categorical_columns
    }
    text_columns |= {schema.per: segments} if schema.per and segments else {}
    for name, column in (text_columns | ({schema.id: ids} if schema.id else {})).items():
        if not {list, dict}.isdisjoint(map(type, column)):
            row = next(index for index, cell in enumerate(column) if type(cell) in (list, dict))
            raise HTTPError(422, "the value must be a scalar", row, name, code="invalid_value")
    ids = list(map(cell_to_text, ids)) if schema.id else ids
    return RequestBatch(
        parse_cells(names, cells, schema),
        ids,
        None,
        segments and list(map(normalize_category, segments)),
    )


def _normalize_record(record: Any, schema: Schema, row_index: int) -> dict[str, Any]:
    """Return `record` with nested objects flattened, and keys matched to the schema's columns."""
    if type(record) is not dict:
        raise HTTPError(422, "the record must be a JSON object", row_index, code="invalid_record")
    flat_record = dict(_flatten_record(record, "", 1, row_index))
    column_indices = find_column_indices(schema.columns, tuple(flat_record))
    values = list(flat_record.values())
    for name in schema.features:
        if name not in column_indices:
            raise HTTPError(
                422,
                "the field is required; send null for a missing value",
                row_index,
                name,
                code="missing_column",
            )
    return {name: values[index] for name, index in column_indices.items()}


def _flatten_record(
    record: dict[str, Any], prefix: str, depth: int, row_index: int
) -> list[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise HTTPError(
            422,
            f"objects may be nested at most {MAX_DEPTH} levels deep",
            row_index,
            code="limit_exceeded",
        )
    fields: list[tuple[str, Any]] = []
    for key, value in record.items():
        if type(value) is dict and value:
            fields += _flatten_record(value, f"{prefix}{key}.", depth + 1, row_index)
        else:
            fields.append((prefix + key, value))
    return fields


def _parse_table(body: bytes, format_name: str, schema: Schema) -> RequestBatch:
    # JSON requests do not need pandas or pyarrow.
    from oddmill.io.readers import read_parquet_size, read_table_bytes

    if format_name == "parquet":
        row_count, column_count, uncompressed_size = read_parquet_size(body)
        check_request_size(
            row_count if uncompressed_size <= _MAX_UNCOMPRESSED_BYTES else MAX_ROWS + 1,
            column_count,
        )
    else:
        check_request_size(max(body.count(b"\n"), body.count(b"\r")) - 100, 1)
    table = read_table_bytes(body, format_name, "the body", schema.spelling, schema.columns)
    check_request_size(len(table.frame), len(schema.features))
    for line, reason in table.malformed.items():
        raise HTTPError(
            422, f"the row {reason}", int(table.frame.index.get_loc(line)), code="malformed_row"
        )
    ids = table.get_raw_column(schema.id)
    segments = table.get_raw_column(schema.per)
    return RequestBatch(
        parse_frame(table.frame, schema, table.separator),
        [None] * len(table.frame) if ids is None else ids,
        segments=segments and list(map(normalize_category, segments)),
    )
