from oddmill.io.http import HTTPError


def test_body_has_code_and_location():
    error = HTTPError(422, "invalid", 0, "speed", code="invalid_value")
    assert error.code == "invalid_value"
    assert error.body == {
        "error_code": "BAD_REQUEST",
        "message": "row 0, field 'speed': invalid",
        "row": 0,
        "field": "speed",
        "code": "invalid_value",
    }


def test_code_is_optional():
    error = HTTPError(413, "too large")
    assert error.code is None
    assert "code" not in error.body
    assert error.body["error_code"] == "RESOURCE_LIMIT_EXCEEDED"
