"""Batch scoring of files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from oddmill.errors import DataError
from oddmill.inference.blob import Blob, make_blob_batch
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.io.directories import SampleFile, escape_filename
from oddmill.modalities.batch import ScoringOptions, ScoringResult
from oddmill.parallel import run_parallel


@dataclass(frozen=True)
class FileScoringJob:
    """The files that one scorer scores.

    Attributes:
        files: The files, in the order of the output.
        options: The options of `oddmill score`.
        record: Logs predictions and returns their output rows. It takes the features and outputs
            of the readable rows, and for all rows a mask of the unreadable ones and the ids.
        resolve_output_paths: Returns the path of each file's overlay, by file name. It takes
            the value of an output option, and the extensions that mark it as a single file.
    """

    files: list[SampleFile]
    options: ScoringOptions
    record: Callable[
        [FeatureBatch, dict[str, np.ndarray], np.ndarray, list[str | None]], pd.DataFrame
    ]
    resolve_output_paths: Callable[[Path | None, tuple[str, ...]], dict[str, Path]]


def score_each_file(
    scorer: Scorer, job: FileScoringJob, score_blob: Callable[[Blob], float]
) -> ScoringResult:
    """Call `score_blob` on all cores, and return one output row per file."""
    schema = scorer.manifest.table

    def score_file(file: SampleFile) -> tuple[Blob, float] | DataError:
        try:
            blob = Blob.from_path(file.name, file.path)
            return blob, score_blob(blob)
        except DataError as error:
            return error

    results = run_parallel(score_file, job.files, schema.traits.file_noun)
    scored = [result for result in results if not isinstance(result, DataError)]
    frame = job.record(
        make_blob_batch([blob for blob, _ in scored], schema),
        {"score": np.array([score for _, score in scored])},
        np.array([isinstance(result, DataError) for result in results], bool),
        [escape_filename(file.name) for file in job.files],
    )
    errors = [escape_filename(str(result)) for result in results if isinstance(result, DataError)]
    return ScoringResult(frame, scorer.version, errors, schema.traits.row_noun)
