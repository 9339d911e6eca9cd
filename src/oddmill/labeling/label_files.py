"""Reads a file of labels for rows or predictions."""

from pathlib import Path

import pandas as pd

from oddmill.dataset.rows import IS_MODEL_SELECTED, LABEL, PARSE_ERROR, parse_typed_rows
from oddmill.errors import DataError
from oddmill.inference.schema import Schema
from oddmill.io.columns import find_column_indices, format_names, get_user_columns
from oddmill.io.readers import read_table_file
from oddmill.io.strings import BOOLEAN_TOKENS, map_cells, normalize_category, parse_labels
from oddmill.io.table import Table
from oddmill.labeling.file_labels import resolve_file_paths, resolve_prediction_files
from oddmill.labeling.id_resolution import resolve_ids
from oddmill.labeling.store import ID_ONLY
from oddmill.monitoring.log import PredictionLog
from oddmill.project.context import Project

PREDICTION_ID_COLUMN = "prediction_id"

_NORMAL_TOKENS = (
    *("normal", "ok", "okay", "fine", "good", "benign", "harmless", "expected", "healthy"),
    *("legit", "legitimate", "genuine", "valid", "clean", "nominal", "inlier", "negative"),
    *("false alarm", "false alert", "false positive", "falsealarm", "falsepositive", "fp"),
    *("true negative", "tn", "no anomaly", "not anomaly", "not an anomaly", "not anomalous"),
    *("no fraud", "not fraud", "no fault", "no defect", "no issue", "no problem"),
)
_UNKNOWN_TOKENS = (
    *("unknown", "unsure", "not sure", "uncertain", "unclear", "undecided", "inconclusive"),
    *("maybe", "don't know", "dont know", "skip", "skipped", "pending", "tbd", "todo", "??", "???"),
    *("unlabelled", "unlabeled", "unreviewed", "not reviewed"),
)


def read_labels(project: Project, path: Path, random: bool) -> tuple[pd.DataFrame, list[str]]:
    """Read the label file at `path`. `random` states that its rows are a random sample.

    Returns:
        The labels as `record_labels` takes them, and those of their ids that no stored row has.

    Raises:
        DataError: The file has no labels, or does not identify the labelled rows.
        StateError: A prediction is not in the log.
    """
    schema = project.settings.data_schema
    label_names = tuple(dict.fromkeys([schema.label or "label", "label"]))
    table = read_table_file(path, path.name, schema.spelling)
    header = tuple(table.frame.columns.tolist())
    column_indices = find_column_indices((*label_names, PREDICTION_ID_COLUMN), header)
    label_index = next(
        (column_indices[name] for name in label_names if name in column_indices), None
    )
    if label_index is None:
        raise DataError(
            f"{path.name} needs a column {label_names[0]!r}; found {format_names(header)}",
            code="missing_column",
        )
    for line, reason in table.malformed.items():
        raise DataError(f"{path.name}, row {line} {reason}", code="malformed_row")
    types = parse_label_strings(table.frame.iloc[:, label_index], schema)
    frame = table.frame[types.notna()]
    if frame.empty:
        raise DataError(f"{path.name}: no row has a label", code="no_labels")

    digests = None
    if PREDICTION_ID_COLUMN in column_indices:
        cells = map_cells(frame.iloc[:, column_indices[PREDICTION_ID_COLUMN]], normalize_category)
        prediction_ids = [cell or "" for cell in cells]
        if schema.traits.is_file_backed:
            rows = resolve_prediction_files(project, prediction_ids)
        else:
            rows, digests = _read_logged_rows(project, prediction_ids)
    else:
        labeled_table = Table(path.name, frame, {}, table.separator)
        if schema.traits.is_file_backed:
            rows = resolve_file_paths(project, labeled_table, path.parent)
        else:
            rows = _parse_labeled_rows(labeled_table, schema)
    unknown_ids = []
    if not schema.features.keys() <= set(rows):
        rows = resolve_ids(project, rows[schema.id].tolist(), digests, path.name)
        unknown_ids = rows[schema.id][rows[ID_ONLY]].tolist()
    labels = rows.assign(**{LABEL: pd.array(types.dropna(), "str"), IS_MODEL_SELECTED: not random})
    return labels, unknown_ids


def parse_label_strings(column: pd.Series, schema: Schema) -> pd.Series:
    """Return None for an unknown label, an empty string for a normal one, or else the type.

    Common synonyms of normal and unknown are recognized, in addition to `schema.normal`.
    """
    types = pd.Series(parse_labels(column, schema.normal), column.index, dtype=object)
    tokens = types.astype("str").str.replace(r"[\s_-]+", " ", regex=True).str.strip(" .!")
    normal_tokens = set(_NORMAL_TOKENS)
    if BOOLEAN_TOKENS.get((schema.normal or "0").casefold()) != 1:
        normal_tokens |= {token for token, value in BOOLEAN_TOKENS.items() if not value}
    return types.mask(tokens.isin(normal_tokens), "").mask(tokens.isin(_UNKNOWN_TOKENS), None)


def select_input_columns(rows: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Return `rows` without the internal columns and the source's label column."""
    return rows[[name for name in get_user_columns(rows) if name != schema.label]]


def _read_logged_rows(
    project: Project, prediction_ids: list[str]
) -> tuple[pd.DataFrame, list[str | None]]:
    """Return the logged rows, and the digest of each row that was logged without its values."""
    schema = project.settings.data_schema
    records = []
    digests = []
    for batch, index in PredictionLog(project).find_predictions(prediction_ids):
        row_id = batch.ids[index]
        if batch.inputs is None and row_id is None:
            raise DataError(
                f"prediction {batch.writer_id}-{batch.first_index + index} was logged as a digest"
                " with no id; label its row instead",
                code="inputs_not_logged",
            )
        columns = {} if batch.inputs is None else batch.inputs.get_columns()
        record = {name: column[index] for name, column in columns.items()}
        records.append(record | ({schema.id: row_id} if schema.id else {}))
        digests.append(batch.digests[index] if batch.digests else None)
    # A column that only some predictions have would be mistaken for missing values in the others.
    common_columns = [name for name in records[0] if all(name in record for record in records)]
    table = Table("the prediction log", pd.DataFrame(records, columns=common_columns))
    return _parse_labeled_rows(table, schema), digests


def _parse_labeled_rows(table: Table, schema: Schema) -> pd.DataFrame:
    """Return the typed input columns, or only the id column if `table` lacks any feature."""
    rows = parse_typed_rows(table, schema.model_copy(update={"label": None}))
    for position, reason in rows[PARSE_ERROR].dropna().items():
        line = table.frame.index[position]
        raise DataError(f"{table.name}, row {line}: {reason}", code="invalid_value")
    if missing_features := [name for name in schema.features if name not in rows]:
        if not (schema.id in rows and rows[schema.id].notna().all()):
            id_option = f", or every row's {schema.id!r}" if schema.id else ""
            raise DataError(
                f"{table.name}: identifying the rows requires {PREDICTION_ID_COLUMN!r}{id_option},"
                f" or the remaining features {format_names(missing_features)}",
                code="missing_column",
            )
        return rows[[schema.id]]
    return select_input_columns(rows, schema)
