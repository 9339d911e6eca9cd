"""Writes a commented `oddmill.yaml`, and updates the columns of an existing one."""

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from oddmill.dataset.column_types import InferredColumnType
from oddmill.io.files import write_bytes
from oddmill.modalities.files import get_file_modality
from oddmill.settings import DataSettings, Settings

_DATA_COMMENTS = {
    "source": (
        "a file, a directory of files, or a SQLAlchemy URL; ${NAME} is read from the environment"
    ),
    "query": "the SQL to run, for a database",
    "label": "empty is unknown, `normal` is normal, and any other value is a known anomaly",
    "normal": "the label of normal rows; by default 0 or false",
    "id": "identifies each row in the output",
    "unique_ids": "true if a later row with the same id replaces the earlier one",
    "group": "rows that share this value stay in one split",
    "time": "the timestamp of each row",
    "series": "which sensor or track each row belongs to",
    "per": "each value, such as a site, gets a detector of its own once it has enough rows",
    "ordered": "true scores each row in the context of the preceding rows",
    "missing": "codes for a missing value, such as [-200]",
    "decimal": "point or comma, for a file in which it is ambiguous",
    "dates": "day-first or month-first, for a file in which it is ambiguous",
    "encoding": "for text that is neither UTF-8 nor UTF-16",
    "sheet": "for a workbook with several tables",
}
_DEFAULT_SECTIONS = """
validation:
  max_quarantined: {0.validation.max_quarantined}  # the largest share of unreadable rows in a batch
  incident_rate: 0.1  # a batch is held for review if the champion flags a larger share

training:
  budget: {0.training.budget:g}  # approximate training seconds; more tries more candidates
  candidates: []  # to choose among these only, such as [knn, infonce+gmm]
  hide_types: false  # also evaluate each anomaly type with its labels left out

gate:
  margin: 0.02  # the loss of AUROC that still counts as no worse
  require_approval: false  # a second person must approve each promotion

retention:
  keep_versions:  # retire all but this many of the newest versions

window:
  batches:  # train on only this many of the newest batches
  days:  # or on only this many of the last days of data.time

predictions:
  inputs: values  # log each scored row's values, or only `digests` of them
  keep_days: 30

monitor:
  retrain: false  # retrain when the monitor raises an alert

# For a team, add a section `services` with ledger, mlflow and storage, and run `oddmill migrate`.
"""


def write_settings(
    path: Path, settings: Settings, column_types: dict[str, InferredColumnType]
) -> None:
    """Write `settings` and the inferred `column_types` to `path`, with a comment on each key."""
    lines = [
        _format_line("name", settings.name, "the registered model's name in MLflow"),
        "seed: 0",
        "false_alarm_rate: 0.01  # the share of normal rows to flag; changing it retrains nothing",
        "assume_clean: false  # true if the unlabelled rows are known to contain no anomalies",
        "\ndata:",
        *_format_section(settings.data, _get_data_comments(settings.data)),
    ]
    if section := settings.modality.traits.config_section:
        comments = get_file_modality(settings.modality.name).get_data_adapter().config_comments
        lines += [f"\n{section}:", *_format_section(getattr(settings, section), comments)]
    if column_types:
        lines += [
            "\n# Each column is a number, category, boolean or timestamp, or else `ignore`.",
            "columns:",
            *(
                "  " + _format_line(name, column_type.kind, column_type.reason)
                for name, column_type in column_types.items()
            ),
        ]
    write_bytes(path, ("\n".join(lines) + "\n" + _DEFAULT_SECTIONS.format(settings)).encode())


def _get_data_comments(data: DataSettings) -> dict[str, str]:
    if not data.holds:
        return _DATA_COMMENTS
    comments = {
        "source": "a directory, or a table that lists the files",
        "holds": "the modality, such as images or video",
    }
    comments |= get_file_modality(data.holds).get_data_adapter().data_comments
    comments |= {
        "per": "one detector for each subdirectory of the source, or each value of this column"
    }
    table_comments = {"paths": "the column of file paths, relative to the table's directory"}
    table_comments |= {key: _DATA_COMMENTS[key] for key in ("label", "normal", "group")}
    return comments | table_comments if data.paths else comments


def _format_section(section: BaseModel, comments: Mapping[str, str]) -> list[str]:
    values = section.model_dump(mode="json")
    return ["  " + _format_line(key, values.get(key), comment) for key, comment in comments.items()]


def update_columns(path: Path, added: dict[str, InferredColumnType], removed: list[str]) -> None:
    """Set the `added` columns and delete the `removed` ones, preserving comments and layout."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 4096
    document = yaml.load(path.read_bytes())
    columns = document["columns"]
    for key in [key for key in columns if str(key) in removed]:
        del columns[key]
    for name, column_type in added.items():
        key = next((key for key in columns if str(key) == name), None)
        if key is None:
            new_key = name if _format_scalar(name) == name else DoubleQuotedScalarString(name)
            # The last key carries the blank lines and comments that follow the section.
            columns.insert(
                max(len(columns) - 1, 0), new_key, column_type.kind, column_type.reason or None
            )
        else:
            columns[key] = column_type.kind
    buffer = io.StringIO()
    yaml.dump(document, buffer)
    write_bytes(path, buffer.getvalue().encode())


def _format_line(key: str, value: Any, comment: str) -> str:
    suffix = "" if value is None else f" {_format_scalar(value)}"
    # YAML allows a plain key only 1,024 characters.
    name = (
        _format_scalar(key) if len(_format_scalar(key)) < 1_000 else f"? {_format_scalar(key)}\n  "
    )
    return f"{name}:{suffix}" + (f"  # {' '.join(comment.split())}" if comment else "")


def _format_scalar(value: Any) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z_/][\w./-]*", value)
    if is_plain and value.lower() not in ("null", "true", "false"):
        return value
    return "".join(
        c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(value, ensure_ascii=False)
    )
