"""Updates the settings and the contract after an intended change to the source."""

from typing import Any

from oddmill.dataset.column_types import InferredColumnType, infer_column_types
from oddmill.dataset.config_inference import concatenate_table_heads
from oddmill.dataset.rows import FILE
from oddmill.dataset.snapshot import AdmittedDataset
from oddmill.dataset.source import Source
from oddmill.dataset.source_sample import SourceSample, sample_source
from oddmill.errors import SettingsError
from oddmill.inference.feature_batch import parse_frame
from oddmill.inference.schema import SHA256_COLUMN, Schema
from oddmill.io.columns import find_column_indices
from oddmill.io.files import hash_json, write_json
from oddmill.io.table import Table
from oddmill.pipeline.creation import infer_contract_from_tables
from oddmill.project.context import Project
from oddmill.project.factories import open_source
from oddmill.project.paths import ADMITTED_FILE
from oddmill.project.settings_file import update_columns
from oddmill.registry.batches import read_admitted_data, read_latest_snapshot
from oddmill.registry.ledger.details import ContractDetails
from oddmill.registry.ledger.entries import Change
from oddmill.registry.ledger.store import Ledger
from oddmill.settings import COLUMN_ROLES, validate_settings
from oddmill.validation.contract import (
    EXPECT_COLUMN_SET,
    EXPECT_MEDIAN_RANGE,
    EXPECT_ROW_COUNT,
    Expectation,
    build_suite,
    find_retyped_columns,
    format_expectation,
    read_contract,
)
from oddmill.validation.expectations import validate_rows

_RETYPE_SAMPLE_ROWS = 2_000


def update_contract(project: Project, reason: str, dry_run: bool = False) -> list[str]:
    """Revise the columns and the contract to match the newest data, and return the differences.

    Only inferred expectations that the data violates are inferred again, so user-defined ones stay.
    Unless `dry_run` is set, the differences are applied and recorded in the ledger with `reason`.

    Raises:
        SettingsError: A column that has a role, such as `data.id`, is missing from the source.
    """
    sample = _sample_newest_data(project)
    settings = project.settings
    added: dict[str, InferredColumnType] = {}
    removed: list[str] = []
    if not settings.modality.traits.is_file_backed:
        added, removed = _find_column_changes(project, sample.tables)
    columns = {name: kind for name, kind in settings.columns.items() if name not in removed}
    columns |= {name: inferred.kind for name, inferred in added.items()}
    schema = validate_settings(settings.model_dump() | {"columns": columns}).data_schema

    contract_file = project.paths.contract_file
    old_contract = read_contract(contract_file) if contract_file.exists() else []
    new_contract = _revise_contract(old_contract, sample, schema)
    changes = [f"- column {name!r}" for name in removed]
    for name, inferred in added.items():
        if name in settings.columns:
            changes.append(f"~ column {name!r}: {settings.columns[name]} becomes {inferred.kind}")
        else:
            suffix = f" ({inferred.reason})" if inferred.reason else ""
            changes.append(f"+ column {name!r}: {inferred.kind}{suffix}")
    changes += _format_difference("-", old_contract, new_contract)
    changes += _format_difference("+", new_contract, old_contract)
    if changes and not dry_run:
        details = ContractDetails(reason=reason, changes=changes)
        Ledger(project).append_change(Change("contract", hash_json(new_contract)[:12], details))
        write_json(contract_file, build_suite(new_contract))
        if added or removed:
            update_columns(project.paths.settings_file, added, removed)
    return changes


def _format_difference(
    sign: str, contract: list[Expectation], other: list[Expectation]
) -> list[str]:
    return [
        f"{sign} expect that {format_expectation(expectation)}"
        for expectation in contract
        if expectation not in other
    ]


def _sample_newest_data(project: Project) -> SourceSample:
    """Sample the tables that changed since the last run, or else those that were new in it."""
    source = open_source(project)
    snapshot = read_latest_snapshot(project)
    if not isinstance(source, Source):
        table = _select_new_files(project, source.read_manifest(source.table_names[0]))
        return SourceSample(len(table.frame), [table], [table])
    table_names = [
        name for name, digest in source.digests.items() if snapshot.sources.get(name) != digest
    ]
    if not table_names:
        store = project.partition_store
        latest_names = {
            name
            for batch in snapshot.batches
            if batch.id in snapshot.latest and batch.parts
            for rows in store.iter_chunks(batch, columns=[FILE])
            for name in rows[FILE].unique()
        }
        table_names = [name for name in source.table_names if name in latest_names]
    return sample_source(source, table_names or source.table_names)


def _select_new_files(project: Project, manifest: Table) -> Table:
    """Return the rows of `manifest` that are in no admitted batch, or all if there are none."""
    dataset = (
        read_admitted_data(project)
        if (project.root / ADMITTED_FILE).exists()
        else AdmittedDataset(batches=[])
    )
    admitted_digests = {
        digest
        for rows in project.partition_store.read_admitted(dataset)
        for digest in rows[SHA256_COLUMN]
    }
    is_malformed = manifest.frame.index.isin(list(manifest.malformed))
    is_new = ~manifest.frame[SHA256_COLUMN].isin(admitted_digests) & ~is_malformed
    if manifest.extra_columns is None or not is_new.any():
        return manifest
    return manifest.take(is_new.to_numpy())


def _find_column_changes(
    project: Project, tables: list[Table]
) -> tuple[dict[str, InferredColumnType], list[str]]:
    """Return the columns that are new or no longer parse as their type, and the removed ones."""
    settings = project.settings
    schema = settings.data_schema
    frame = concatenate_table_heads(tables)
    roles = {getattr(schema, role): role for role in COLUMN_ROLES if getattr(schema, role)}
    indices = find_column_indices(tuple({**settings.columns, **roles}), tuple(frame.columns))
    for name, role in roles.items():
        if name not in indices and role != "label":
            raise SettingsError(
                f"the {role} column {name!r} is missing; change data.{role} in oddmill.yaml first",
                code="missing_column",
            )
    removed = [name for name in settings.columns if name not in indices and name not in roles]
    known_indices = set(indices.values())
    new_indices = [index for index in range(frame.shape[1]) if index not in known_indices]
    added = infer_column_types(frame.iloc[:, new_indices], {})
    for name, kind in schema.features.items():
        if name in indices and name not in roles:
            column = frame.iloc[:_RETYPE_SAMPLE_ROWS, [indices[name]]].set_axis([name], axis=1)
            column_schema = Schema(features={name: kind}, spelling=schema.spelling)
            if 2 * len(parse_frame(column, column_schema).errors) > len(column):
                added |= {
                    column_name: inferred
                    for column_name, inferred in infer_column_types(column, {}).items()
                    if inferred.kind != kind
                }
    return added, removed


def _revise_contract(
    contract: list[Expectation], sample: SourceSample, schema: Schema
) -> list[Expectation]:
    rows, (column_set, *candidates) = infer_contract_from_tables(sample.uniform_samples, schema)
    retyped_columns = set(find_retyped_columns(contract, schema))
    metadata_columns = schema.traits.metadata_columns

    def is_applicable(expectation: Expectation) -> bool:
        column = _get_column(expectation)
        if not _is_inferred(expectation):
            return column in (None, *schema.columns, *metadata_columns)
        return (
            expectation["type"] != EXPECT_COLUMN_SET
            and column in {None, *schema.features, *metadata_columns} - retyped_columns
        )

    applicable = list(filter(is_applicable, contract))
    inferred = list(filter(_is_inferred, applicable))
    covered_columns = set(map(_get_column, inferred))
    # The row count can be checked only if the sample contains every row.
    is_complete = len(rows) == sample.row_count
    checkable = [item for item in inferred if is_complete or item["type"] != EXPECT_ROW_COUNT]
    violated = validate_rows(rows, schema, checkable, 0.99).failed_expectations
    violated_keys = {(item["type"], _get_column(item)) for item in violated}
    additions = [
        item
        for item in candidates
        if _get_column(item) not in covered_columns
        or (item["type"], _get_column(item)) in violated_keys
    ]
    if schema.traits.is_file_backed:
        # Earlier images stay valid after a change such as new lighting.
        old_bounds = {
            _get_column(item): item["kwargs"]
            for item in violated
            if item["type"] == EXPECT_MEDIAN_RANGE
        }
        additions = [
            _widen_range(item, old_bounds[_get_column(item)])
            if _get_column(item) in old_bounds and item["type"] == EXPECT_MEDIAN_RANGE
            else item
            for item in additions
        ]
    old_column_set = next(
        (item for item in contract if item["type"] == EXPECT_COLUMN_SET and _is_inferred(item)),
        column_set,
    )
    # A different column order is not a change.
    if set(old_column_set["kwargs"]["column_set"]) == set(column_set["kwargs"]["column_set"]):
        column_set = old_column_set
    return [column_set, *(item for item in applicable if item not in violated), *additions]


def _widen_range(expectation: Expectation, bounds: dict[str, Any]) -> Expectation:
    kwargs = expectation["kwargs"]
    widened_bounds = {
        "min_value": min(kwargs["min_value"], bounds["min_value"]),
        "max_value": max(kwargs["max_value"], bounds["max_value"]),
    }
    return expectation | {"kwargs": kwargs | widened_bounds}


def _get_column(expectation: Expectation) -> str | None:
    return expectation["kwargs"].get("column")


def _is_inferred(expectation: Expectation) -> bool:
    return bool(expectation["meta"].get("inferred"))
