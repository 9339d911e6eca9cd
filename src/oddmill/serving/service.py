"""Scores requests: small ones in micro-batches on the event loop, others on worker threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.requests import JSON_MEDIA_TYPE, RequestBatch
from oddmill.inference.scorer import Scorer
from oddmill.io.http import HTTPError
from oddmill.modalities.presenter import Presenter
from oddmill.modality import get_modality
from oddmill.project.context import Project
from oddmill.registry.versions import VersionRegistry
from oddmill.serving.log_uploader import LogUploader
from oddmill.serving.log_writer import PredictionLogWriter
from oddmill.serving.metrics import ServerMetrics
from oddmill.serving.model_loader import ModelLoader
from oddmill.serving.request_scoring import Routed, route_rows, score_request_body

_MAX_MICRO_BATCH_BODY_BYTES = 16_384

type Predictions = list[dict[str, Any]]
type _PendingRequest = tuple[RequestBatch, asyncio.Future[Predictions]]


@cache
def _get_presenter(modality: str) -> Presenter:
    return get_modality(modality).get_presenter()


class ScoringService:
    """Scores requests with the project's champions, and logs each prediction."""

    def __init__(self, project: Project) -> None:
        self.model_loader = ModelLoader(
            VersionRegistry(project), project.settings.predictions.shadow
        )
        self.log_writer = PredictionLogWriter(project, self.model_loader)
        self._log_uploader = LogUploader(project)
        self.metrics = ServerMetrics(self)
        self._executor = ThreadPoolExecutor(2, "scoring")
        self._pending_requests: dict[Scorer, list[_PendingRequest]] = {}

    @property
    def error_message(self) -> str | None:
        return self.log_writer.error_message or self.model_loader.loaded_models.error_message

    def stop(self) -> None:
        """Stop all threads, and flush and upload the prediction log."""
        self._executor.shutdown()
        self.model_loader.stop()
        self.log_writer.stop()
        self._log_uploader.stop()

    async def predict(
        self, body: bytes, content_type_header: bytes, explain: bool, segment: str | None
    ) -> dict[str, Any]:
        """Return the response body for a request. `segment`, if given, applies to all its rows.

        Raises:
            HTTPError: The request is invalid, there is no champion, or the log cannot be written.
        """
        media_type = content_type_header.partition(b";")[0].strip().lower().decode("latin-1")
        if self.log_writer.is_lagging:
            await self.log_writer.wait_for_flush()
        models = self.model_loader.loaded_models
        router = models.router
        if router is None:
            raise HTTPError(
                503, models.error_message or "there is no champion yet", code="no_champion"
            )
        loop = asyncio.get_running_loop()
        schema = router.pooled_scorer.manifest.table
        parts: list[Routed[Predictions]] = []
        response_fields: dict[str, Any] = {}
        is_batchable = media_type == JSON_MEDIA_TYPE and schema.traits.has_independent_rows
        if is_batchable and len(body) <= _MAX_MICRO_BATCH_BODY_BYTES and not explain:
            request_rows = _get_presenter(schema.modality).decode_request(
                body, JSON_MEDIA_TYPE, content_type_header, router.pooled_scorer
            )
            futures = [
                (scorer, self._enqueue_request(scorer, rows, loop), indices)
                for scorer, rows, indices in route_rows(router, request_rows, segment)
            ]
            parts = [(scorer, await future, indices) for scorer, future, indices in futures]
        else:
            arguments = (router, body, media_type, content_type_header, explain, segment)
            results = await loop.run_in_executor(self._executor, score_request_body, *arguments)
            for scorer, result, indices in results:
                predictions = self._record_predictions(scorer, result.rows, result.scores)
                response_fields = result.response_fields
                for name, column in result.prediction_fields.items():
                    for prediction, value in zip(predictions, column, strict=True):
                        prediction[name] = value
                parts.append((scorer, predictions, indices))
        if len(parts) == 1:
            scorer, predictions, _ = parts[0]
        else:
            scorer = router.pooled_scorer
            predictions = _restore_row_order(parts)
        return {"model_version": scorer.version, "predictions": predictions} | response_fields

    def _enqueue_request(
        self, scorer: Scorer, rows: RequestBatch, loop: asyncio.AbstractEventLoop
    ) -> asyncio.Future[Predictions]:
        future = loop.create_future()
        if not self._pending_requests:
            loop.call_soon(self._score_pending_requests)
        self._pending_requests.setdefault(scorer, []).append((rows, future))
        return future

    def _score_pending_requests(self) -> None:
        """Score the requests of one event loop iteration together, at about the cost of one."""
        pending_requests = self._pending_requests
        self._pending_requests = {}
        for scorer, requests in pending_requests.items():
            try:
                ids = list(chain.from_iterable(rows.ids for rows, _ in requests))
                values = FeatureBatch.concatenate([rows.values for rows, _ in requests])
                predictions = self._record_predictions(
                    scorer, RequestBatch(values, ids), scorer.score_batch(values)
                )
            except Exception as error:
                for _, future in requests:
                    if not future.done():
                        future.set_exception(error)
                continue
            start = 0
            for rows, future in requests:
                if not future.done():
                    future.set_result(predictions[start : start + len(rows.ids)])
                start += len(rows.ids)

    def _record_predictions(
        self, scorer: Scorer, rows: RequestBatch, scores: np.ndarray
    ) -> Predictions:
        """Add the predictions to the log and the metrics, and return them as response items."""
        batch = self.log_writer.enqueue_predictions(scorer, rows, scores)
        predictions: Predictions = [
            {
                "prediction_id": prediction_id,
                "score": score,
                "p_value": p_value,
                "is_anomaly": flag > 0,
            }
            for prediction_id, (_, score, p_value, flag) in zip(
                batch.get_prediction_ids(), batch.results.tolist(), strict=True
            )
        ]
        if scorer.manifest.table.id:
            for prediction, row_id in zip(predictions, rows.ids, strict=True):
                prediction["id"] = row_id
        if scorer.manifest.table.per:
            for prediction in predictions:
                prediction["model_version"] = scorer.version
        self.metrics.record_predictions(batch.version, len(batch), int(batch.results[:, 3].sum()))
        return predictions


def _restore_row_order(parts: list[Routed[Predictions]]) -> Predictions:
    predictions_by_index = {
        index: prediction
        for _, predictions, indices in parts
        for index, prediction in zip(indices or (), predictions, strict=True)
    }
    return [predictions_by_index[index] for index in range(len(predictions_by_index))]
