"""Writes the server's predictions to the prediction log, in batches and off the request path."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict, deque

import numpy as np

from oddmill.inference.requests import RequestBatch
from oddmill.inference.scorer import Scorer
from oddmill.io.http import HTTPError
from oddmill.monitoring.log import PredictionLog
from oddmill.monitoring.media_store import MediaStore
from oddmill.monitoring.prediction_batch import PredictionBatch
from oddmill.polling import PeriodicThread
from oddmill.project.context import Project
from oddmill.serving.model_loader import ModelLoader

_FLUSH_INTERVAL_SECONDS = 0.2
_MAX_LAG_SECONDS = 0.9
_FLUSH_TIMEOUT_SECONDS = 5

logger = logging.getLogger("oddmill")


class PredictionLogWriter:
    """Queues predictions, and applies backpressure once the oldest has waited about a second.

    Attributes:
        error_message: Why the last flush failed, or None if it succeeded.
    """

    def __init__(self, project: Project, model_loader: ModelLoader) -> None:
        self._prediction_log = PredictionLog(project)
        self._model_loader = model_loader
        self._settings = project.settings.predictions
        self._media_store = MediaStore(project)
        # The writer id and next index, by version: contiguous indices are stored in fewer batches.
        self._id_counters: dict[int, tuple[str, int]] = defaultdict(
            lambda: (secrets.token_hex(6), 0)
        )
        self._queue: deque[tuple[float, PredictionBatch]] = deque()
        self.error_message: str | None = None
        self._thread = PeriodicThread("log-writer", _FLUSH_INTERVAL_SECONDS, self._flush_queue)

    @property
    def is_lagging(self) -> bool:
        try:
            return time.monotonic() - self._queue[0][0] > _MAX_LAG_SECONDS
        except IndexError:
            return False

    async def wait_for_flush(self) -> None:
        """Wait until the log no longer lags. Raises HTTPError on a failed write or a timeout."""
        deadline = time.monotonic() + _FLUSH_TIMEOUT_SECONDS
        while self.is_lagging:
            if self.error_message or time.monotonic() > deadline:
                raise HTTPError(
                    503,
                    self.error_message or "timed out waiting for the prediction log to be written",
                    code="prediction_log_unavailable",
                )
            await asyncio.sleep(0.01)

    def enqueue_predictions(
        self, scorer: Scorer, rows: RequestBatch, scores: np.ndarray
    ) -> PredictionBatch:
        """Assign ids to the predictions, queue them and return them. Event loop only."""
        results = np.empty((len(scores), 4))
        results[:, 0] = time.time()
        results[:, 1] = scores
        results[:, 2], results[:, 3] = scorer.apply_threshold(scores)
        version = scorer.version or 0
        writer_id, next_index = self._id_counters[version]
        batch = PredictionBatch(writer_id, next_index, version, results, rows.ids, rows.values)
        if len(batch):
            self._id_counters[version] = (writer_id, next_index + len(batch))
            self._queue.append((time.monotonic(), batch))
        return batch

    def stop(self) -> None:
        """Stop the thread, and flush the queue."""
        self._thread.stop()
        self._flush_queue()

    def _flush_queue(self) -> None:
        """Dequeue batches only after they are written, so that a failed write is retried."""
        try:
            pending = self._queue.copy()
            self._write_batches([batch for _, batch in pending])
            for _ in pending:
                self._queue.popleft()
            self.error_message = None
        except Exception as error:
            if self.error_message is None:
                logger.warning(f"Cannot write the prediction log; rejecting requests: {error}")
            self.error_message = f"the prediction log cannot be written: {error}"

    def _write_batches(self, batches: list[PredictionBatch]) -> None:
        if not batches:
            return
        batches_by_version: dict[int, list[PredictionBatch]] = defaultdict(list)
        for batch in batches:
            batches_by_version[batch.version].append(batch)
        merged = [PredictionBatch.concatenate(group) for group in batches_by_version.values()]
        shadow_scorers = self._model_loader.loaded_models.shadow_scorers
        digests_only = self._settings.inputs == "digests"
        self._prediction_log.write_batches(
            [
                batch.prepare_for_log(shadow_scorers.get(batch.version), digests_only)
                for batch in merged
            ],
            {batch.version: batch.inputs.schema for batch in merged if batch.inputs is not None},
            self._settings.keep_days,
        )
        for batch in merged:
            self._media_store.store_files(batch)
