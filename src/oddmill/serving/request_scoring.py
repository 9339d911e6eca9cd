"""Routes the rows of a request to their scorers, and scores a request body of any modality."""

from typing import Any

from oddmill.errors import DataError, StaleStateError
from oddmill.inference.attribution import EXPLANATION_FIELD_NAMES
from oddmill.inference.requests import RequestBatch
from oddmill.inference.router import ScorerRouter
from oddmill.inference.scorer import Scorer
from oddmill.io.http import MAX_EXPLAINED_ROWS, HTTPError
from oddmill.modalities.presenter import RequestScoringResult
from oddmill.modality import get_modality

type Routed[T] = tuple[Scorer, T, list[int] | None]
"""A scorer, its rows or their results, and the row indices in the request (None for all rows)."""


def route_rows(
    router: ScorerRouter, rows: RequestBatch, segment: str | None
) -> list[Routed[RequestBatch]]:
    """Group `rows` by scorer. `segment`, if given, applies to all of them.

    Raises:
        HTTPError: The project has segments, and the request specifies none.
    """
    if not router.segment_column:
        return [(router.pooled_scorer, rows, None)]
    if segment is None and rows.segments is None and rows.ids:
        raise HTTPError(
            422,
            "the field is missing; send it in each row, or as ?per=VALUE for all rows",
            field=router.segment_column,
            code="missing_segment",
        )
    if segment is None:
        indices_by_scorer = router.route_rows(rows.segments or [])
    else:
        indices_by_scorer = {router.get_scorer(segment): []}
    if len(indices_by_scorer) <= 1:
        scorer = next(iter(indices_by_scorer), router.pooled_scorer)
        return [(scorer, _conform_rows(scorer, rows), None)]
    return [
        (scorer, _conform_rows(scorer, rows.take(indices)), indices)
        for scorer, indices in indices_by_scorer.items()
    ]


def score_request_body(
    router: ScorerRouter,
    body: bytes,
    media_type: str,
    content_type_header: bytes,
    explain: bool,
    segment: str | None,
) -> list[Routed[RequestScoringResult]]:
    """Decode and score `body`, and return each scorer's result. Raises HTTPError if invalid."""
    presenter = get_modality(router.pooled_scorer.manifest.table.modality).get_presenter()
    results: list[Routed[RequestScoringResult]] = []
    try:
        rows = presenter.decode_request(body, media_type, content_type_header, router.pooled_scorer)
        for scorer, scorer_rows, indices in route_rows(router, rows, segment):
            result = presenter.score_request(scorer, scorer_rows)
            result.response_fields |= rows.response_fields or {}
            if explain:
                _check_explanation_limit(max(len(rows.ids), len(result.rows.ids)))
                result.prediction_fields["reasons"] = _explain_rows(scorer, result.rows)
            results.append((scorer, result, indices))
    except DataError as error:
        status = 409 if isinstance(error, StaleStateError) else 422
        raise HTTPError(status, str(error), code=error.code) from None
    return results


def _conform_rows(scorer: Scorer, rows: RequestBatch) -> RequestBatch:
    return RequestBatch(scorer.conform_to_schema(rows.values), rows.ids)


def _check_explanation_limit(row_count: int) -> None:
    if row_count > MAX_EXPLAINED_ROWS:
        raise HTTPError(
            413,
            f"explain=true allows at most {MAX_EXPLAINED_ROWS:,} rows, got {row_count:,}",
            code="limit_exceeded",
        )


def _explain_rows(scorer: Scorer, rows: RequestBatch) -> list[list[dict[str, Any]]]:
    attributions: list[list[dict[str, Any]]] = [[] for _ in rows.ids]
    for row_index, *values in scorer.explain_batch(rows.values):
        attributions[row_index].append(dict(zip(EXPLANATION_FIELD_NAMES, values, strict=True)))
    return attributions
