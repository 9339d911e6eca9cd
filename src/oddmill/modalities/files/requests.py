"""Extracts the uploaded files from a request body."""

from typing import Any

import python_multipart
from python_multipart.exceptions import FormParserError

from oddmill.errors import DataError
from oddmill.inference.blob import Blob, make_blob_batch
from oddmill.inference.requests import (
    BINARY_MEDIA_TYPE,
    JSON_MEDIA_TYPE,
    MULTIPART_MEDIA_TYPE,
    RequestBatch,
    extract_records,
    parse_json,
)
from oddmill.inference.schema import PATH_COLUMN, Schema
from oddmill.io.http import MAX_BODY_BYTES, MAX_FILES, HTTPError

# The client's name for a file, if any, and its content.
type _Upload = tuple[str | None, Blob]


def decode_uploads(body: bytes, content_type: str, header: bytes, schema: Schema) -> RequestBatch:
    """Parse a `body` that is one file, a multipart form, or JSON records with base64 content.

    `header` is the full Content-Type, which includes the boundary of a form.

    Raises:
        HTTPError: `content_type` is unsupported, or `body` is invalid or has too many files.
    """
    if content_type == MULTIPART_MEDIA_TYPE:
        uploads = _parse_form(body, header)
    elif content_type == JSON_MEDIA_TYPE:
        records = extract_records(
            parse_json(body), Schema(features={schema.traits.file_noun: "category"})
        )
        _check_file_count(len(records))
        uploads = [_parse_record(record, row, schema) for row, record in enumerate(records)]
    elif (
        content_type.startswith(("image/", "video/", "audio/")) or content_type == BINARY_MEDIA_TYPE
    ):
        uploads = [(None, Blob.from_bytes("the body", body))]
    else:
        raise HTTPError(
            415,
            f"Content-Type must be the file's media type, {MULTIPART_MEDIA_TYPE} or"
            f" {JSON_MEDIA_TYPE}",
            code="unsupported_media_type",
        )
    return RequestBatch(
        make_blob_batch([blob for _, blob in uploads], schema), [name for name, _ in uploads]
    )


def _check_file_count(count: int) -> None:
    if count > MAX_FILES:
        raise HTTPError(
            413, f"a request may contain at most {MAX_FILES} files", code="limit_exceeded"
        )


def _parse_form(body: bytes, header: bytes) -> list[_Upload]:
    uploads: list[_Upload] = []
    fields: list[Any] = []

    def add_file(file: Any) -> None:
        name = (file.file_name or b"").decode(errors="replace") or None
        blob = Blob.from_bytes(name or f"file {len(uploads)}", file.file_object.getvalue())
        uploads.append((name, blob))
        _check_file_count(len(uploads))

    def add_field(field: Any) -> None:
        fields.append(field)
        _check_file_count(len(fields))

    try:
        parser = python_multipart.create_form_parser(
            {"Content-Type": header}, add_field, add_file, {"MAX_MEMORY_FILE_SIZE": MAX_BODY_BYTES}
        )
        parser.write(body)
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise HTTPError(400, f"invalid multipart form: {error}", code="invalid_form") from None
    if not uploads:
        raise HTTPError(400, "the multipart form contains no file", code="invalid_form")
    if not body.rstrip().endswith(b"--"):
        raise HTTPError(400, "the multipart form is truncated", code="invalid_form")
    return uploads


def _parse_record(record: Any, row: int, schema: Schema) -> _Upload:
    field = schema.traits.file_noun
    record = record if type(record) is dict else {field: record}
    name = record.get(PATH_COLUMN)
    if type(name) not in (str, type(None)):
        raise HTTPError(422, "the value must be a string", row, PATH_COLUMN, code="invalid_value")
    try:
        return name, Blob.from_request_value(name or f"row {row}", record.get(field))
    except DataError as error:
        raise HTTPError(422, str(error), row, field, code=error.code) from None
