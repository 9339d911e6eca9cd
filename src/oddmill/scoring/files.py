"""Input files and output paths for scoring images and clips."""

from itertools import groupby
from pathlib import Path, PurePosixPath

from oddmill.errors import DataError
from oddmill.inference.router import ScorerRouter
from oddmill.inference.schema import PATH_COLUMN, Schema
from oddmill.inference.scorer import Scorer
from oddmill.io.directories import SampleFile
from oddmill.io.formats import detect_table_format
from oddmill.modalities.files.source import FileSource
from oddmill.project.context import Project


def list_input_files(project: Project, schema: Schema, path: Path) -> list[SampleFile]:
    """Return the files at `path`: a single file, a directory, or a table that lists files."""
    return _open_file_source(project, schema, path).sample_files


def group_files_by_scorer(
    project: Project, router: ScorerRouter, path: Path
) -> list[tuple[Scorer, list[SampleFile]]]:
    """Return the files at `path` in order, in consecutive groups that share a scorer.

    Raises:
        DataError: `router` needs the segment of each file, and `path` does not provide it.
    """
    source = _open_file_source(project, router.pooled_scorer.manifest.table, path)
    if not (router.segment_column and source.sample_files):
        return [(router.pooled_scorer, source.sample_files)]
    segments = source.get_file_segments()
    if segments is None or not (source.path_column or all(segments.values())):
        raise DataError(
            f"{path} does not specify the {router.segment_column} of each file; pass a directory"
            " with one subdirectory per value, a table with that column, or --per VALUE",
            code="missing_segment",
        )
    groups = groupby(source.sample_files, lambda file: router.get_scorer(segments[file.name]))
    return [(scorer, list(files)) for scorer, files in groups]


def resolve_output_paths(
    project: Project, files: list[SampleFile], target: Path | None, suffixes: tuple[str, ...]
) -> dict[str, Path]:
    """Return the path of each file's visualization, by file name.

    A `target` with one of the `suffixes` is the output file. Any other `target` is a directory,
    in which each output has its input's relative path and the first suffix.

    Raises:
        DataError: `target` is one file for several inputs, or overlaps the inputs or the source.
    """
    if target is None:
        return {}
    if target.suffix.lower() not in suffixes:
        relative_paths = _assign_relative_paths(files, suffixes[0])
        output_paths = {name: target / path for name, path in relative_paths.items()}
    elif len(files) == 1:
        output_paths = {files[0].name: target}
    else:
        raise DataError(
            f"{target} is one file, but there are {len(files):,} inputs; pass a directory instead",
            code="invalid_output_path",
        )
    input_paths = {file.path.resolve() for file in files}
    overwrites_input = any(path.resolve() in input_paths for path in output_paths.values())
    source_path = (project.root / Path(project.settings.data.source).expanduser()).resolve()
    if overwrites_input or target.resolve().is_relative_to(source_path):
        raise DataError(
            f"{target} would overwrite or join the input or data.source; choose another path",
            code="output_overlaps_input",
        )
    return output_paths


def _open_file_source(project: Project, schema: Schema, path: Path) -> FileSource:
    is_table = detect_table_format(path)
    path_column = (project.settings.data.paths or PATH_COLUMN) if is_table else None
    return FileSource(path, schema, path_column, project.paths.generated)


def _assign_relative_paths(files: list[SampleFile], suffix: str) -> dict[str, PurePosixPath]:
    """Return paths that are unique regardless of case, and cannot escape the output directory."""
    paths: dict[str, PurePosixPath] = {}
    used_paths: set[str] = set()
    for file in files:
        if file.name in paths:
            continue
        parts = PurePosixPath(file.name.replace("\\", "/")).parts
        safe_parts = [part for part in parts if part.strip("./")] or ["unnamed"]
        path = PurePosixPath(*safe_parts).with_suffix(suffix)
        while str(path).lower() in used_paths:
            path = path.with_stem(f"{path.stem}{file.path.suffix or '_'}")
        paths[file.name] = path
        used_paths.add(str(path).lower())
    return paths
