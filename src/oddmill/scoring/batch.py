"""Scores a file or a directory with a project's models."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from oddmill.errors import DataError, SettingsError
from oddmill.inference.router import ScorerRouter
from oddmill.inference.schema import Schema
from oddmill.io.strings import normalize_category
from oddmill.modalities.batch import ScoringOptions, ScoringResult
from oddmill.modalities.files.batch_scoring import FileScoringJob
from oddmill.modalities.files.presenter import FilePresenter
from oddmill.modality import get_modality, list_modalities
from oddmill.project.context import Project
from oddmill.registry.versions import VersionRegistry, is_compatible_with_pooled
from oddmill.scoring.files import group_files_by_scorer, resolve_output_paths
from oddmill.scoring.results import record_file_predictions
from oddmill.scoring.tables import score_tables


def score_source(
    project: Project, path: Path, version: int | None, options: ScoringOptions
) -> ScoringResult:
    """Score the file or directory at `path` with `version`, or with the champions if it is None.

    Raises:
        SettingsError: One of the `options` does not apply to the model.
        DataError: The input cannot be read, or an output path overlaps it.
    """
    router = _load_router(VersionRegistry(project), version, options.per)
    schema = router.pooled_scorer.manifest.table
    _check_output_paths(schema, path, options)
    presenter = get_modality(schema.modality).get_presenter()
    if not isinstance(presenter, FilePresenter):
        return score_tables(project, router, path, options)

    results = []
    for scorer, files in group_files_by_scorer(project, router, path):
        record_predictions = partial(
            record_file_predictions, scorer, log_project=project if options.log else None
        )
        resolve_paths = partial(resolve_output_paths, project, files)
        job = FileScoringJob(files, options, record_predictions, resolve_paths)
        result = presenter.score_files(scorer, job)
        if options.sink and len(result.frame):
            options.sink(result.frame)
            result = replace(result, frame=result.frame.iloc[:0])
        results.append(result)
    return ScoringResult.concatenate(results)


def _check_output_paths(schema: Schema, input_path: Path, options: ScoringOptions) -> None:
    supported_options = (*get_modality(schema.modality).get_presenter().output_options, "output")
    for option, output_path in options.output_paths.items():
        if option not in supported_options:
            modality_names = " or ".join(
                modality.name
                for modality in list_modalities()
                if option in modality.get_presenter().output_options
            )
            raise SettingsError(
                f"--{option} is for {modality_names}, and this model is for {schema.modality}",
                code="invalid_option",
            )
        # A table in a directory of images or clips is never read as input.
        is_exempt = (
            schema.traits.is_file_backed and option in ("output", "events") and input_path.is_dir()
        )
        if output_path.resolve().is_relative_to(input_path.resolve()) and not is_exempt:
            raise DataError(
                f"the output {output_path} would overwrite or join the input; choose another path",
                code="output_overlaps_input",
            )


def _load_router(
    versions: VersionRegistry, version: int | None, segment: str | None
) -> ScorerRouter:
    """If `version` or `segment` is set, the router sends every row to one scorer."""
    if version is None and segment is None:
        return versions.load_router()
    scorer = versions.load_scorer(version)
    if version is None:
        if not scorer.manifest.table.per:
            raise SettingsError(
                "--per requires `data.per`, which this project does not set", code="invalid_option"
            )
        segment_versions = versions.for_segment(normalize_category(segment) or "")
        if segment_versions.ledger.get_state().champion:
            segment_scorer = segment_versions.load_scorer()
            if is_compatible_with_pooled(segment_scorer, scorer):
                scorer = segment_scorer
    return ScorerRouter(scorer, {}, None)
