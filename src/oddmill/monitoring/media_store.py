"""Retains copies of scored images and clips for review and labelling."""

import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

from oddmill.io.files import atomic_write
from oddmill.monitoring.prediction_batch import PredictionBatch
from oddmill.project.context import Project


class MediaStore:
    """One directory per day, of up to `predictions.files_mb`. Half is reserved for alarms."""

    def __init__(self, project: Project) -> None:
        self._directory = project.paths.predictions / "files"
        self._policy = project.settings.predictions
        self._date = ""
        self._used_bytes = 0

    def store_files(self, batch: PredictionBatch) -> None:
        """Copy those input files of `batch` that fit in today's quota."""
        inputs = batch.inputs
        if (
            inputs is None
            or not inputs.schema.traits.is_file_backed
            or self._policy.inputs == "digests"
        ):
            return
        self._rotate_directories()
        quota_bytes = self._policy.files_mb << 20
        alarm_digests = {blob.digest for blob in inputs.source_refs[batch.results[:, 3] > 0]}
        for digest, blob in {blob.digest: blob for blob in inputs.source_refs}.items():
            path = self._directory / self._date / digest
            if path.exists():
                continue
            max_bytes = quota_bytes if digest in alarm_digests else quota_bytes // 2
            with blob.open() as file:
                size = file.seek(0, os.SEEK_END)
                if self._used_bytes + size <= max_bytes:
                    file.seek(0)
                    with atomic_write(path) as temporary_path, temporary_path.open("wb") as copy:
                        shutil.copyfileobj(file, copy)
                    self._used_bytes += size

    def find_path(self, digest: str) -> Path | None:
        """Return the path of a retained file with this `digest`, if there is one."""
        paths = (directory / digest for directory in self._directory.glob("????-??-??"))
        return next((path for path in paths if path.is_file()), None)

    def _rotate_directories(self) -> None:
        """If the date has changed, switch to its directory and delete the expired ones."""
        now = datetime.now(UTC)
        if self._date == f"{now:%Y-%m-%d}":
            return
        self._date = f"{now:%Y-%m-%d}"
        paths = self._directory.glob(f"{self._date}/*")
        self._used_bytes = sum(path.stat().st_size for path in paths)
        min_date = f"{now - timedelta(days=self._policy.keep_days):%Y-%m-%d}"
        for directory in self._directory.glob("????-??-??"):
            if directory.name < min_date:
                shutil.rmtree(directory, ignore_errors=True)
