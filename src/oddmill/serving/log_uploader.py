"""Uploads the server's prediction log to shared storage, off the request path."""

import logging

from oddmill.errors import OddmillError
from oddmill.monitoring.log_sync import upload_log
from oddmill.polling import PeriodicThread
from oddmill.project.context import Project

_UPLOAD_INTERVAL_SECONDS = 30

logger = logging.getLogger("oddmill")


class LogUploader:
    """Uploads periodically. Only the first of consecutive failures is logged."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._is_failing = False
        self._thread = PeriodicThread("log-uploader", _UPLOAD_INTERVAL_SECONDS, self._upload_log)

    def stop(self) -> None:
        """Stop the thread, and upload once more."""
        self._thread.stop()
        self._upload_log()

    def _upload_log(self) -> None:
        try:
            upload_log(self._project)
            self._is_failing = False
        except OddmillError as error:
            if not self._is_failing:
                logger.warning(f"Cannot upload the prediction log; it is kept locally: {error}")
            self._is_failing = True
