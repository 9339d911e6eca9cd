"""Detects whether a source is file-backed, and infers its settings."""

from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any

from oddmill.dataset.column_types import find_column, infer_column_types
from oddmill.dataset.config_inference import check_labels
from oddmill.errors import DataError, SettingsError
from oddmill.io.directories import list_visible_files
from oddmill.io.formats import FORMAT_BY_SUFFIX, detect_table_format
from oddmill.io.readers import read_table_file
from oddmill.io.table import Table
from oddmill.modalities.files import FileModality, get_file_modality
from oddmill.modalities.files.source import FileSource
from oddmill.modality import list_modalities
from oddmill.settings import Settings, validate_parse_options, validate_settings

_MAX_INSPECTED_ROWS = 50
_MAX_SCANNED_BYTES = 1 << 20
_MAX_BINARY_LISTING_BYTES = 16 << 20


def infer_file_config(
    path: Path, overrides: dict[str, Any], excluded_paths: list[Path]
) -> Settings | None:
    """Infer the settings of a file-backed source.

    Args:
        path: A directory, one file, or a table with a column of paths.
        overrides: The user's settings, which take precedence. They include the section `data`.
        excluded_paths: Directories to ignore.

    Returns:
        The settings, or None if `path` contains ordinary tables.

    Raises:
        SettingsError: A setting in `overrides` is invalid, or does not apply to files.
        DataError: The column `data.paths` contains no paths of a known file type.
    """
    data = dict(overrides["data"])
    if path.is_dir():
        implied = next(
            (m.name for m in _list_file_modalities() if data.get(m.identifying_setting)), None
        )
        data["holds"] = (
            data.get("holds") or implied or _detect_directory_modality(path, excluded_paths)
        )
    elif detect_table_format(path) and path.is_file():
        data |= _infer_listing_config(path, data)
    else:
        data["holds"] = _detect_modality([path.name])
    if not data.get("holds"):
        return None
    inapplicable_keys = ["id", "time", "series", "ordered"]
    if not data.get("paths"):
        inapplicable_keys += ["label", "normal", "group"]
    if key := next((key for key in inapplicable_keys if data.get(key)), None):
        raise SettingsError(
            f"data.{key} does not apply, because {path.name} is read as {data['holds']}. To provide"
            " labels and groups, use a table with a column of paths",
            code="inapplicable_setting",
        )
    settings = validate_settings(overrides | {"data": data})
    section = settings.modality.traits.config_section
    if section is None:
        return settings
    files = FileSource(path, settings.data_schema, settings.data.paths, excluded_paths).sample_files
    inferred = get_file_modality(data["holds"]).get_data_adapter().infer_config(files)
    return validate_settings(
        overrides | {"data": data, section: inferred | overrides.get(section, {})}
    )


def describe_files(source: FileSource) -> str:
    """Summarise the files and labels of `source`, so that a user can check the inferred layout."""
    files = source.sample_files
    schema = source.schema
    plural_suffix = "" if len(files) == 1 else "s"
    lines = [f"Found {len(files):,} {schema.traits.file_noun}{plural_suffix}."]
    has_annotations = any(file.label or file.is_test_set for file in files)
    for is_test_set, heading in ((False, "Training set"), (True, "Test set")):
        counts = Counter(
            file.label or "unlabelled" for file in files if file.is_test_set == is_test_set
        )
        if counts and has_annotations:
            summary = ", ".join(f"{count:,} {label}" for label, count in counts.most_common(12))
            lines.append(f"{heading}: {summary}")
    if source.path_column:
        label_clause = f", and {schema.label!r} the labels" if schema.label else ""
        lines.append(f"Column {source.path_column!r} contains the paths{label_clause}.")
    else:
        lines += get_file_modality(schema.modality).get_data_adapter().get_layout_hints(files)
    return "\n".join(lines)


def _list_file_modalities() -> list[FileModality]:
    return [modality for modality in list_modalities() if isinstance(modality, FileModality)]


def _detect_modality(names: list[str], min_count: float = 1) -> str | None:
    """Return the modality with the most files among `names`, if it has at least `min_count`."""
    suffixes = Counter(PurePosixPath(name).suffix.lower() for name in names)
    counts = {
        modality: sum(suffixes[suffix] for suffix in modality.traits.file_suffixes)
        for modality in _list_file_modalities()
    }
    best = max(counts, key=lambda modality: modality.detection_weight * counts[modality])
    return best.name if counts[best] >= min_count else None


def _detect_directory_modality(directory: Path, excluded_paths: list[Path]) -> str | None:
    """Return the directory's file modality, if any. A few plots among tables are ignored."""
    names = list_visible_files(directory, excluded_paths)
    table_count = sum(
        bool(detect_table_format(Path(name))) for name in names if not name.endswith(".txt")
    )
    modality_name = _detect_modality(names)
    if not table_count or not modality_name:
        return modality_name
    min_count = max(table_count, get_file_modality(modality_name).min_files_among_tables)
    return _detect_modality(names, min_count)


def _infer_listing_config(path: Path, data: dict[str, Any]) -> dict[str, Any]:
    """Return the `data` settings of a table that lists files, or {} for an ordinary table.

    Unless `data.paths` is set, a table with numeric features is an ordinary table.
    """
    if not (data.get("paths") or _may_list_files(path)):
        return {}
    table = read_table_file(path, path.name, validate_parse_options(data))
    header = [str(name) for name in table.frame.columns]
    explicit_column = find_column(data["paths"], header, "paths") if data.get("paths") else None
    if explicit_column:
        candidates = [explicit_column]
    else:
        candidates = [
            name for name in header if header.count(name) == 1 and "mask" not in name.lower()
        ]
    head = Table(table.name, table.frame.iloc[:_MAX_INSPECTED_ROWS])
    for path_column in candidates:
        cells = [cell for cell in head.get_raw_column(path_column) or [] if cell]
        modality_name = _detect_modality(cells, len(cells) / 2 or 1)
        if modality_name and (
            explicit_column or any((path.parent / cell).is_file() for cell in cells)
        ):
            break
    else:
        if explicit_column:
            raise DataError(
                f"{path.name}: column {explicit_column!r} contains no paths of images or clips;"
                " correct data.paths",
                code="invalid_path_column",
            )
        return {}
    config = {
        key: find_column(data[key], header, key)
        for key in ("label", "group", "per")
        if data.get(key)
    }
    reserved_columns = dict.fromkeys([path_column, *config.values()], "paths")
    decisions = infer_column_types(table.frame, reserved_columns)
    if not explicit_column and any(decision.kind == "number" for decision in decisions.values()):
        return {}
    # In a table of paths, a column named `label` can have no other purpose.
    config = {"label": next((name for name in header if name.lower() == "label"), "")} | config
    if config["label"]:
        labels = table.frame[config["label"]]
        normal_labels = set(labels.astype("str").str.strip().str.lower()) & {"good", "normal", "ok"}
        config["normal"] = data.get("normal") or min(normal_labels, default="")
        check_labels(labels, config["normal"] or None)
    config = {key: value for key, value in config.items() if value}
    return {"holds": modality_name, "paths": path_column} | config


def _may_list_files(path: Path) -> bool:
    """A fast precheck, which avoids parsing an ordinary table twice."""
    if FORMAT_BY_SUFFIX.get(path.suffix.lower()) not in ("csv", "json"):
        return path.stat().st_size < _MAX_BINARY_LISTING_BYTES
    with path.open("rb") as file:
        # Without NUL bytes, ASCII characters in UTF-16 match too.
        head = file.read(_MAX_SCANNED_BYTES).replace(b"\0", b"").lower()
    return any(
        suffix.encode() in head
        for modality in _list_file_modalities()
        for suffix in modality.traits.file_suffixes
    )
