"""The HTTP error type, and the limits on requests."""

MAX_BODY_BYTES = 32 << 20
MAX_ROWS = 100_000
MAX_CELLS = 5_000_000
MAX_FILES = 256
MAX_DECODED_PIXELS = 20_000_000_000
MAX_EXPLAINED_ROWS = 1_000
MAX_DEPTH = 8
MAX_REQUESTS_IN_FLIGHT = 512
MAX_BYTES_IN_FLIGHT = 64 << 20
BODY_TIMEOUT_SECONDS = 30

_MLFLOW_ERROR_CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "ENDPOINT_NOT_FOUND",
    409: "RESOURCE_CONFLICT",
    413: "RESOURCE_LIMIT_EXCEEDED",
    500: "INTERNAL_ERROR",
    503: "TEMPORARILY_UNAVAILABLE",
}


class HTTPError(Exception):
    """An error response.

    Attributes:
        status: The HTTP status.
        code: Identifies the cause for programs, if the raiser specified it.
        body: The JSON body: MLflow's `error_code` and `message`, the zero-based `row` and the
            `field` (null if unknown), and `code` if there is one.
    """

    def __init__(
        self,
        status: int,
        message: str,
        row: int | None = None,
        field: str | None = None,
        *,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        location: list[str] = []
        if row is not None:
            location.append(f"row {row}")
        if field is not None:
            location.append(f"field {field!r}")
        self.body = {
            "error_code": _MLFLOW_ERROR_CODES.get(status, "BAD_REQUEST"),
            "message": f"{', '.join(location)}: {message}" if location else message,
            "row": row,
            "field": field,
        }
        if code is not None:
            self.body["code"] = code
