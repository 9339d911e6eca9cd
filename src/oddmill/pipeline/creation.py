"""Creates a project for a data source."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from oddmill.dataset.column_types import InferredColumnType
from oddmill.dataset.config_inference import infer_config
from oddmill.dataset.rows import parse_typed_rows
from oddmill.dataset.source import Source, is_database, prefix_errors_with_table
from oddmill.dataset.source_sample import sample_source
from oddmill.errors import SettingsError, StateError
from oddmill.inference.schema import Schema
from oddmill.io.files import write_json
from oddmill.io.table import Table
from oddmill.io.urls import extract_secrets
from oddmill.modalities.files import get_file_modality
from oddmill.modalities.files.config_inference import describe_files, infer_file_config
from oddmill.modalities.files.source import FileSource
from oddmill.pipeline.graph import write_dvc_file
from oddmill.project.context import Project
from oddmill.project.factories import open_dvc_repo
from oddmill.project.paths import GENERATED_PATHS
from oddmill.project.settings_file import write_settings
from oddmill.settings import Settings, validate_parse_options
from oddmill.validation.contract import Expectation, build_suite, infer_contract


@dataclass(frozen=True)
class ProjectCreationResult:
    """What `create_project` inferred.

    `secret_variables` names the environment variables for the source's secrets, which must be set
    for every run.
    """

    name: str
    row_count: int
    column_decisions: dict[str, InferredColumnType]
    expectation_count: int
    secret_variables: list[str]
    summary: str


@dataclass(frozen=True)
class _SourceInspection:
    settings: Settings
    column_decisions: dict[str, InferredColumnType]
    sample_tables: list[Table]
    row_count: int
    summary: str


def create_project(
    root: Path, data: dict[str, Any], ignore: Sequence[str] = (), name: str | None = None
) -> ProjectCreationResult:
    """Infer the settings and the contract from a source, and write the project files.

    No project file is written unless the source can be read.

    Args:
        root: The project directory.
        data: The `data` section of the settings, with at least `source`.
        ignore: The columns that must not become features.
        name: The model name. The default is derived from the name of `root`.

    Raises:
        StateError: `root` already contains one of the project files.
        SettingsError: `data` is invalid.
        DataError: The source cannot be read.
    """
    project = Project(root)
    for path in (project.paths.settings_file, project.paths.contract_file):
        if path.exists():
            raise StateError(
                f"{path} already exists; if the source changed, run `oddmill contract update`",
                code="file_exists",
            )
    location, secrets = _normalize_source_location(project, data["source"])
    if data.get("query") and not is_database(location):
        raise SettingsError(
            "--query requires a database URL, but --data is a path", code="invalid_option"
        )
    os.environ.update(secrets)
    name = name or re.sub(r"[^\w.-]+", "-", project.root.name).strip("-.")[:100] or "scorer"
    overrides = {"name": name, "data": data | {"source": location}}
    inspection = _inspect_files(project, overrides) or _inspect_tables(project, overrides, ignore)
    settings = inspection.settings
    _, contract = infer_contract_from_tables(inspection.sample_tables, settings.data_schema)

    write_dvc_file(project)
    open_dvc_repo(project).initialize()
    _update_gitignore(project)
    write_json(project.paths.contract_file, build_suite(contract))
    write_settings(project.paths.settings_file, settings, inspection.column_decisions)
    return ProjectCreationResult(
        name,
        inspection.row_count,
        inspection.column_decisions,
        len(contract),
        list(secrets),
        inspection.summary,
    )


def infer_contract_from_tables(
    tables: list[Table], schema: Schema
) -> tuple[pd.DataFrame, list[Expectation]]:
    """Return the rows of `tables` parsed by `schema`, and the contract inferred from them."""
    frames = []
    for table in tables:
        with prefix_errors_with_table(table.name):
            frames.append(parse_typed_rows(table, schema))
    rows = pd.concat(frames, ignore_index=True)
    return rows, infer_contract(rows, schema)


def _inspect_files(project: Project, overrides: dict[str, Any]) -> _SourceInspection | None:
    """Return None unless the source consists of files of a file-backed modality."""
    location = overrides["data"]["source"]
    if is_database(location):
        return None
    path = project.root / location
    settings = infer_file_config(path, overrides, project.paths.generated)
    if not settings:
        return None
    source = FileSource(path, settings.data_schema, settings.data.paths, project.paths.generated)
    adapter = get_file_modality(settings.modality.name).get_data_adapter()
    manifest = source.read_manifest(path.name, adapter.max_inspected_files)
    return _SourceInspection(
        settings, {}, [manifest], len(source.sample_files), describe_files(source)
    )


def _inspect_tables(
    project: Project, overrides: dict[str, Any], ignored_columns: Sequence[str]
) -> _SourceInspection:
    data = overrides["data"]
    source = Source(
        data["source"],
        project.root,
        validate_parse_options(data),
        data.get("query"),
        (),
        project.paths.generated,
    )
    sample = sample_source(source, source.table_names)
    settings, decisions, order_evidence = infer_config(sample.tables, overrides, ignored_columns)
    summary = f"Read {sample.row_count:,} rows."
    if settings.data.id and settings.data_schema.traits.has_independent_rows:
        has_unique_ids = _has_unique_ids(sample.tables, settings.data.id)
        data_section = settings.data.model_copy(update={"unique_ids": has_unique_ids})
        settings = settings.model_copy(update={"data": data_section})
        summary += (
            " Their ids are unique, so a later row with the same id replaces the earlier one."
            if has_unique_ids
            else " Their ids repeat, so each row is a separate observation."
        )
    if order_evidence:
        conclusion = "matters" if settings.data.ordered else "does not seem to matter"
        summary += f" Their order {conclusion}: {order_evidence}. `data.ordered` overrides this."
    return _SourceInspection(settings, decisions, sample.uniform_samples, sample.row_count, summary)


def _has_unique_ids(tables: list[Table], column: str) -> bool:
    ids = [row_id for table in tables for row_id in table.get_raw_column(column) or () if row_id]
    return len(set(ids)) == len(ids)


def _normalize_source_location(project: Project, source: str) -> tuple[str, dict[str, str]]:
    """Return the location to store in the settings, and the secrets extracted from it.

    A path inside the project is relative, so that it moves with the project. Others are absolute.
    """
    if is_database(source):
        return extract_secrets(source)
    path = Path(source).expanduser().resolve()
    if path.is_relative_to(project.root):
        path = path.relative_to(project.root)
    return path.as_posix(), {}


def _update_gitignore(project: Project) -> None:
    path = project.root / ".gitignore"
    existing_lines = path.read_bytes().splitlines() if path.exists() else []
    patterns = [f"/{generated_path}".encode() for generated_path in GENERATED_PATHS]
    if missing_patterns := [pattern for pattern in patterns if pattern not in existing_lines]:
        separator = b"\n" if existing_lines else b""
        with path.open("ab") as file:
            file.write(separator + b"# Written by oddmill\n" + b"\n".join(missing_patterns) + b"\n")
