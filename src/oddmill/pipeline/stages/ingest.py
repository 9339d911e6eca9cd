"""Ingest: store the source's new rows, and write a snapshot of the current data."""

import logging
from collections.abc import Iterator

import pandas as pd

from oddmill.dataset.ingestion import store_new_rows
from oddmill.dataset.rows import SMALL_DATASET_ROWS, parse_typed_rows
from oddmill.dataset.snapshot import (
    INDEX_FILE_NAME,
    LABELS_ORIGIN,
    Batch,
    Partition,
    Snapshot,
    SourceTableState,
    read_partition_index,
)
from oddmill.dataset.source import Source, prefix_errors_with_table
from oddmill.dataset.staging import StagingArea
from oddmill.errors import DataError, SettingsError
from oddmill.integrations.dvc import DvcRepo
from oddmill.io.columns import format_names, normalize_column_name
from oddmill.io.files import hash_json, write_json
from oddmill.labeling.store import LabelStore
from oddmill.modalities.files.source import FileSource
from oddmill.pipeline.params import compute_ingestion_digest, compute_stage_params
from oddmill.progress import track_row_progress
from oddmill.project.context import Project
from oddmill.project.paths import PARAMS_FILE
from oddmill.registry.batches import read_latest_snapshot
from oddmill.registry.data_versions import restore_partition

logger = logging.getLogger("oddmill")


def ingest(project: Project, source: Source | FileSource, dvc: DvcRepo) -> None:
    """Store the new rows of `source`, then write the snapshot and every stage's parameters.

    A table that cannot be read becomes a batch with an error, which the validate stage reports.

    Raises:
        SettingsError: `data.label` names an unknown column.
    """
    snapshot = read_latest_snapshot(project)
    dvc.restore_missing_outputs(project.paths.batches / INDEX_FILE_NAME, "ingest")
    partitions = read_partition_index(project.paths.batches)
    for partition in partitions:
        restore_partition(project, partition, project.paths.batches)

    ingestion_digest = compute_ingestion_digest(project)
    if (snapshot.reading, snapshot.sources) == (ingestion_digest, source.digests) and partitions:
        logger.info("ingest: no new data")
    else:
        previous = snapshot
        snapshot = _build_snapshot(project, source, previous, ingestion_digest)
        write_json(project.paths.snapshot_file, snapshot.model_dump())
        _log_row_counts(previous, snapshot, project.settings.data_schema.traits.row_noun)
    if snapshot.unused_columns:
        logger.info(
            "  not used until `oddmill contract update`: new columns"
            f" {format_names(snapshot.unused_columns)}"
        )
    write_json(project.root / PARAMS_FILE, compute_stage_params(project, snapshot))


def _log_row_counts(previous: Snapshot, snapshot: Snapshot, row_noun: str) -> None:
    previous_digests = {part.sha256 for batch in previous.batches for part in batch.parts}
    new_row_count = sum(
        part.current_row_count
        for batch in snapshot.batches
        for part in batch.parts
        if part.sha256 not in previous_digests
    )
    row_count = sum(batch.row_count for batch in snapshot.batches)
    logger.info(f"ingest: {row_count:,} {row_noun}, {new_row_count:,} of them new")


def _build_snapshot(
    project: Project, source: Source | FileSource, previous: Snapshot, ingestion_digest: str
) -> Snapshot:
    """Read the tables that changed since `previous`, and store their new rows."""
    schema = project.settings.data_schema
    store = project.partition_store
    states = _find_unchanged_tables(
        previous, ingestion_digest, source.digests, read_partition_index(store.directory)
    )
    unchanged_ranges = {name: state.rows for name, state in states.items()}
    staging = StagingArea(schema, project.paths.state, previous.block if states else None)
    label_store = LabelStore(project, schema)
    unreadable_batches: list[Batch] = []
    for name, digest in source.digests.items():
        if name in states:
            continue
        try:
            states[name] = _stage_table(project, source, name, staging, label_store)
        except DataError as error:
            batch_id = hash_json([name, digest])[:8]
            unreadable_batches.append(Batch(id=batch_id, origin=name, fault=str(error)))

    # Any table may lack the label column, so only a name that occurs nowhere counts as a typo.
    is_label_undeclared = schema.label and schema.label not in project.settings.columns
    if is_label_undeclared and states and not any(state.has_labels for state in states.values()):
        raise SettingsError(
            f"data.label is {schema.label!r}, but neither the source nor `columns` has that column",
            code="missing_column",
        )
    labeled_row_keys = [key for state in states.values() for key in state.labeled_row_keys]
    staging.add_table(LABELS_ORIGIN, label_store.get_unmatched_rows(labeled_row_keys))
    batches, ranges = store_new_rows(store, staging, previous.batches, unchanged_ranges)
    batches += unreadable_batches
    previous_batches = {batch.id: batch for batch in previous.batches}
    updated_batch_ids = [
        batch.id
        for batch in batches
        if batch.id not in previous_batches or batch.has_new_rows(previous_batches[batch.id])
    ]
    tables = {
        name: states[name].model_copy(update={"rows": ranges[name]}) for name in sorted(states)
    }
    unused_columns = (column for state in tables.values() for column in state.unused)
    return Snapshot(
        reading=ingestion_digest,
        sources=source.digests,
        batches=batches,
        latest=updated_batch_ids or [batch.id for batch in batches if batch.id in previous.latest],
        unused_columns=list(dict.fromkeys(unused_columns)),
        tables=tables,
        block=staging.block_duration,
    )


def _find_unchanged_tables(
    previous: Snapshot,
    ingestion_digest: str,
    table_digests: dict[str, str],
    partitions: list[Partition],
) -> dict[str, SourceTableState]:
    # In a small dataset, new rows still change the splits of the existing ones.
    is_small = sum(batch.row_count for batch in previous.batches) < SMALL_DATASET_ROWS
    if previous.reading != ingestion_digest or is_small:
        return {}
    stored_digests = {partition.sha256 for partition in partitions}
    return {
        name: state
        for name, state in previous.tables.items()
        if previous.sources[name] == table_digests.get(name) and state.rows.keys() <= stored_digests
    }


def _stage_table(
    project: Project,
    source: Source | FileSource,
    name: str,
    staging: StagingArea,
    label_store: LabelStore,
) -> SourceTableState:
    schema = project.settings.data_schema
    initial_length = len(staging)
    header: dict[str, None] = {}
    labeled_row_keys: set[str] = set()

    def iter_typed_chunks() -> Iterator[pd.DataFrame]:
        for chunk in track_row_progress(source.iter_chunks(name), lambda chunk: len(chunk.frame)):
            header.update(dict.fromkeys(map(str, chunk.frame.columns)))
            if not chunk.frame.empty:
                yield label_store.apply_labels(parse_typed_rows(chunk, schema), labeled_row_keys)

    with prefix_errors_with_table(name):
        staging.add_table(name, iter_typed_chunks())
    if len(staging) == initial_length:
        raise DataError(f"{name} has a header but no rows", code="empty_source")
    known_columns = set(map(normalize_column_name, (*project.settings.columns, *schema.columns)))
    return SourceTableState(
        unused=[column for column in header if normalize_column_name(column) not in known_columns],
        has_labels=schema.label in staging.tables[-1].header,
        labeled_row_keys=sorted(labeled_row_keys),
    )
