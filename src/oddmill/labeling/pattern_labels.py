"""Turns a user's decision on a recurring pattern into labels on its rows."""

import numpy as np
import pandas as pd

from oddmill.dataset.rows import DIGEST, IS_MODEL_SELECTED, LABEL, hash_with_occurrence
from oddmill.errors import DataError, StateError
from oddmill.labeling.label_files import parse_label_strings, select_input_columns
from oddmill.project.context import Project
from oddmill.registry.versions import Version, VersionRegistry
from oddmill.settings import validate_settings
from oddmill.training.sampling import load_segment_training_rows


def make_pattern_labels(project: Project, pattern_id: str, label: str) -> pd.DataFrame:
    """Return the example rows of a pattern, each with `label`, as `record_labels` takes them.

    Raises:
        DataError: `label` means unknown.
        StateError: No champion or latest version has that pattern.
    """
    schema = project.settings.data_schema
    [anomaly_type] = parse_label_strings(pd.Series([label]), schema)
    if pd.isna(anomaly_type):
        raise DataError(
            f"--as must be `normal` or an anomaly type, got {label!r}", code="invalid_label"
        )
    version, hashes = _find_pattern(VersionRegistry(project), pattern_id)
    settings = validate_settings(version.read_record("settings"))
    rows = load_segment_training_rows(
        project.partition_store, version.read_admitted_data(), settings, version.segment
    )
    rows = rows[np.isin(hash_with_occurrence(rows[DIGEST].to_numpy()), np.array(hashes, np.uint64))]
    rows = select_input_columns(rows, schema)
    return rows.assign(
        **{LABEL: pd.array([anomaly_type] * len(rows), "str"), IS_MODEL_SELECTED: True}
    )


def _find_pattern(versions: VersionRegistry, pattern_id: str) -> tuple[Version, list[str]]:
    for segment, state in versions.ledger.get_states().items():
        for number in filter(None, (state.champion, state.latest)):
            if not versions.is_retired(number):
                version = versions.for_segment(segment).get_version(number)
                for pattern in version.read_record("evaluation").get("patterns", []):
                    if pattern["id"] == pattern_id:
                        return version, pattern["example_hashes"]
    raise StateError(
        f"there is no pattern {pattern_id!r}; `oddmill status` lists the current ones",
        code="unknown_pattern",
    )
