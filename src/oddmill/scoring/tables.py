"""Scores a table or a directory of tables, whose rows may form a sequence.

Chunks are read in order, `score_chunk` is mapped over them, and its results are written in order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from oddmill.dataset.source import Source, prefix_errors_with_table
from oddmill.errors import DataError
from oddmill.inference.chunk import Chunk
from oddmill.inference.feature_batch import FeatureBatch, parse_frame
from oddmill.inference.result_frames import make_attributions_frame
from oddmill.inference.router import ScorerRouter
from oddmill.inference.schema import Schema
from oddmill.inference.scorer import Scorer
from oddmill.io.strings import cell_to_text, map_cells, normalize_category
from oddmill.io.table import Table
from oddmill.modalities.batch import ScoringOptions, ScoringResult
from oddmill.modality import get_modality
from oddmill.monitoring.log import LogBlock
from oddmill.parallel import map_parallel
from oddmill.progress import track_row_progress
from oddmill.project.context import Project
from oddmill.scoring.results import PredictionLogOptions, build_result_frame, write_prediction_log
from oddmill.settings import validate_parse_options

_MAX_ATTRIBUTIONS = 3
_MAX_REPORTED_ERRORS = 1_000


@dataclass(frozen=True)
class TableScoringJob:
    """The inputs that all chunks share.

    Attributes:
        router: Selects the scorer of each row.
        log_options: None disables the prediction log.
        explain: Whether to add feature attributions to the alarms.
        use_row_ids: Whether output rows have the value of `data.id` instead of a row number.
        include_file_name: Whether to add a `file` column.
    """

    router: ScorerRouter
    log_options: PredictionLogOptions | None
    explain: bool
    use_row_ids: bool
    include_file_name: bool


@dataclass(frozen=True)
class ChunkResult:
    """A chunk's output rows, its prediction log blocks, and one message per invalid row."""

    frame: pd.DataFrame
    log_blocks: list[LogBlock]
    row_errors: list[str]


def score_tables(
    project: Project, router: ScorerRouter, path: Path, options: ScoringOptions
) -> ScoringResult:
    """Score the tables at `path`. If `options.sink` is set, it receives the rows instead.

    The pooled scorer defines the input schema and the stream state for every segment.

    Raises:
        DataError: A table cannot be read, or lacks a required column.
    """
    scorer = router.pooled_scorer
    schema = scorer.manifest.table
    parse_options = validate_parse_options(schema.spelling.model_dump() | options.parse_options)
    schema = schema.model_copy(update={"spelling": parse_options})
    source = Source(
        str(path.resolve()), Path(), parse_options, None, schema.columns, project.paths.generated
    )
    presenter = get_modality(schema.modality).get_presenter()
    tracker = presenter.create_stream_tracker(scorer, options.state)
    tables = (_read_chunks(source, name, schema) for name in source.table_names)
    chunks = chain.from_iterable(map(tracker.attach_context, tables) if tracker else tables)
    first_chunk = next(chunks)
    log_options = PredictionLogOptions.from_project(project) if options.log else None
    use_row_ids = schema.id in first_chunk.raw_columns
    job = TableScoringJob(router, log_options, options.explain, use_row_ids, path.is_dir())
    chunks = chain([first_chunk], chunks)
    del first_chunk

    if options.executor:
        results = options.executor.map(score_chunk, job, chunks)
    else:
        # One chunk already uses all cores. A second thread fills the idle time between its steps.
        results = map_parallel(partial(score_chunk, job), chunks, 1 if tracker else 2)
    frames: list[pd.DataFrame] = []
    stream_scores: list[pd.DataFrame] = []
    errors: list[str] = []
    error_count = 0
    for result in track_row_progress(results, lambda result: len(result.frame)):
        write_prediction_log(project, [scorer, *router.segment_scorers.values()], result.log_blocks)
        (options.sink or frames.append)(result.frame)
        errors += result.row_errors[: _MAX_REPORTED_ERRORS - len(errors)]
        error_count += len(result.row_errors)
        if tracker:
            scores = result.frame[["score", "p_value", "is_anomaly"]]
            stream_scores.append(scores.dropna(subset="score"))
    return ScoringResult(
        pd.concat(frames or [result.frame.iloc[:0]], ignore_index=True),
        scorer.version,
        errors,
        events=tracker.get_events(pd.concat(stream_scores)) if tracker else None,
        state=tracker.state if tracker else None,
        omitted_error_count=error_count - len(errors),
    )


def score_chunk(job: TableScoringJob, chunk: Chunk) -> ChunkResult:
    """Score `chunk` on any worker: no file is accessed, and all values are picklable.

    Raises:
        DataError: The router's segment column is missing.
    """
    router = job.router
    segment_column = router.segment_column
    if segment_column and segment_column not in chunk.raw_columns:
        raise DataError(
            f"{chunk.file}: column {segment_column!r} is missing; it selects the detector of each"
            " row. Add it, or pass one value for all rows with --per",
            code="missing_column",
        )
    if not (segment_column and len(chunk)):
        return _apply_scorer(router.pooled_scorer, job, chunk)
    segments = chunk.raw_columns[segment_column]
    frames: list[pd.DataFrame] = []
    log_blocks: list[LogBlock] = []
    for scorer, indices in router.route_rows(map(normalize_category, segments)).items():
        result = _apply_scorer(scorer, job, chunk.take(indices))
        frames.append(result.frame.set_axis(indices))
        log_blocks += result.log_blocks
    frame = pd.concat(frames).sort_index().reset_index(drop=True)
    if not job.use_row_ids:
        frame["row"] = chunk.start + 1 + frame.index
    if segment_column not in frame:
        score_index = frame.columns.tolist().index("score")
        frame.insert(score_index, segment_column, pd.array(segments, "str"))
    return ChunkResult(frame, log_blocks, chunk.errors)


def _read_chunks(source: Source, table_name: str, schema: Schema) -> Iterator[Chunk]:
    """Yield at least one chunk, which may be empty."""
    row_offset = 0
    with prefix_errors_with_table(table_name):
        for table in source.iter_chunks(table_name):
            yield _parse_chunk(table, row_offset, schema)
            row_offset += len(table.frame)


def _parse_chunk(table: Table, row_offset: int, schema: Schema) -> Chunk:
    batch = parse_frame(table.frame, schema, table.separator, table.dialect)
    line_numbers = table.frame.index
    errors = {
        index: f"row {line_numbers[index]}, column {column!r}: {message}"
        for index, (column, message) in batch.errors.items()
    }
    errors |= {
        line_numbers.get_loc(line_number): f"row {line_number} {message}"
        for line_number, message in table.malformed.items()
    }
    invalid_mask = np.zeros(len(batch), bool)
    invalid_mask[list(errors)] = True
    raw_names = filter(None, (schema.id, schema.per, *_get_sequence_columns(schema)))
    raw_columns = {name: table.get_raw_column(name) for name in raw_names}
    return Chunk(
        table.name,
        row_offset,
        batch.take(~invalid_mask) if errors else batch,
        invalid_mask,
        {name: cells for name, cells in raw_columns.items() if cells is not None},
        [f"{table.name}, {errors[index]}" for index in sorted(errors)],
    )


def _get_sequence_columns(schema: Schema) -> list[str]:
    names = (schema.time, schema.series) if schema.traits.is_ordered else ()
    return [name for name in names if name]


def _apply_scorer(scorer: Scorer, job: TableScoringJob, chunk: Chunk) -> ChunkResult:
    schema = scorer.manifest.table
    batch = chunk.values
    if scorer is not job.router.pooled_scorer:
        batch = scorer.conform_to_schema(batch)
    outputs = scorer.compute_outputs(batch)
    ids = chunk.raw_columns.get(schema.id or "")
    output_ids = (ids or [None] * len(chunk)) if job.use_row_ids else None
    frame, blocks = build_result_frame(
        scorer, batch, outputs, chunk.invalid_mask, output_ids, job.log_options, chunk.start, ids
    )
    for name in _get_sequence_columns(schema):
        if name not in frame:
            frame.insert(1, name, pd.array(chunk.raw_columns[name], "str"))
    if job.explain:
        _, is_anomaly = scorer.apply_threshold(outputs["score"])
        row_indices = np.flatnonzero(~chunk.invalid_mask)[is_anomaly]
        frame = frame.join(_build_attribution_columns(scorer, batch.take(is_anomaly), row_indices))
    if job.include_file_name:
        frame.insert(0, "file", pd.Series(chunk.file, frame.index, "str"), allow_duplicates=True)
    return ChunkResult(frame, blocks, chunk.errors)


def _build_attribution_columns(
    scorer: Scorer, alarms: FeatureBatch, row_indices: np.ndarray
) -> pd.DataFrame:
    """Return the columns `reason_N`, `seen_N` and `expected_N`, indexed by `row_indices`."""
    attributions = make_attributions_frame(
        scorer.explain_batch(alarms, _MAX_ATTRIBUTIONS), pd.Index(row_indices)
    )
    ranks = attributions.groupby(level=0).cumcount().to_numpy()
    columns = {}
    for rank in range(_MAX_ATTRIBUTIONS):
        selected = attributions[ranks == rank]
        for field, prefix in (("column", "reason"), ("seen", "seen"), ("expected", "expected")):
            cells = map_cells(selected[field].astype(object), cell_to_text)
            columns[f"{prefix}_{rank + 1}"] = pd.Series(cells, selected.index, "str")
    return pd.DataFrame(columns)
