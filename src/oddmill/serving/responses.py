"""The models of the response bodies, from which the OpenAPI response schemas are generated.

For speed, the handlers serialize plain dictionaries and never instantiate these models.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class _ResponseModel(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Reason(_ResponseModel):
    """One column's contribution to a score, with its observed (`seen`) and expected value."""

    column: str
    seen: Any
    expected: Any
    contribution: float


class MlflowPrediction(_ResponseModel):
    """The result for one row."""

    score: float
    p_value: float
    is_anomaly: bool


class Prediction(MlflowPrediction):
    """The result for one row, with its id in the prediction log."""

    prediction_id: str
    id: str | None = None
    reasons: list[Reason] = []
    uncertainty: float | None = None
    model_version: int | None = None


class ScoreResponse(_ResponseModel):
    """The predictions, in the order of the request's rows."""

    model_version: int
    predictions: list[Prediction]


class InvocationsResponse(_ResponseModel):
    """The predictions, in the format of MLflow's scoring server."""

    predictions: list[MlflowPrediction]


class HealthResponse(_ResponseModel):
    """The status of the server. `problem` is null for a client that lacks the token."""

    status: Literal["ok", "degraded", "unavailable"]
    model_version: int | None
    problem: str | None


class ErrorResponse(_ResponseModel):
    """MLflow's error body, with the reason `code`, zero-based `row` and `field` if known."""

    error_code: str
    message: str
    code: str | None = None
    row: int | None = None
    field: str | None = None
