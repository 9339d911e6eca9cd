"""Finds the one stored observation that a label refers to, if the label has only an id."""

from collections import defaultdict
from contextlib import suppress

import pandas as pd

from oddmill.dataset.ranges import ranges_to_mask
from oddmill.dataset.rows import PARSE_ERROR, add_missing_feature_columns
from oddmill.errors import DataError, StateError
from oddmill.inference.feature_batch import parse_frame
from oddmill.labeling.store import ID_ONLY
from oddmill.monitoring.prediction_batch import compute_input_digests
from oddmill.project.context import Project
from oddmill.registry.batches import read_admitted_data, read_latest_snapshot

_IS_EXCLUDED = "_oddmill_is_excluded"


def resolve_ids(
    project: Project, ids: list[str], digests: list[str | None] | None, file_name: str
) -> pd.DataFrame:
    """Return a row for each of `ids`, with the features of the stored row that has it.

    An id that no stored row has gets missing values, and is marked `ID_ONLY`.

    Args:
        project: The project whose stored rows are searched.
        ids: Values of the id column.
        digests: For logged predictions, the digest that each row's values must have, if known.
        file_name: The name of the label file, for messages.

    Raises:
        DataError: An id does not identify one observation.
    """
    schema = project.settings.data_schema
    stored = _read_rows(project, ids)
    stored_digests = compute_input_digests(parse_frame(stored, schema)) if len(stored) else []
    is_excluded = stored[_IS_EXCLUDED].to_numpy()
    observations: dict[str, dict[str, int]] = defaultdict(dict)
    for position, (row_id, digest) in enumerate(
        zip(stored[schema.id], stored_digests, strict=True)
    ):
        observations[row_id][digest] = position

    positions = []
    for row_id, expected in zip(ids, digests or [None] * len(ids), strict=True):
        candidates = [
            index for digest, index in observations[row_id].items() if expected in (None, digest)
        ]
        if len(candidates) > 1 and project.settings.data.unique_ids:
            # A correction has replaced the others.
            candidates = [index for index in candidates if not is_excluded[index]] or candidates
        may_repeat = bool(observations[row_id]) or project.settings.data.unique_ids is False
        if len(candidates) > 1 or (not candidates and may_repeat):
            raise DataError(
                f"{file_name}: {schema.id} {row_id!r} does not identify one row, since ids repeat"
                f" ({len(candidates)} stored rows match). Give the row's values too, or label its"
                " prediction_id while `predictions.inputs` is `values`",
                code="ambiguous_id",
            )
        positions.append(candidates[0] if candidates else -1)
    rows = stored[list(schema.features)].reindex(positions).reset_index(drop=True)
    rows[schema.id] = pd.array(ids, "str")
    rows[ID_ONLY] = [position < 0 for position in positions]
    return rows


def _read_rows(project: Project, ids: list[str]) -> pd.DataFrame:
    """Return the readable stored rows with any of `ids`, and whether training excludes each."""
    schema = project.settings.data_schema
    excluded_ranges = {}
    with suppress(StateError):
        excluded_ranges = {
            batch.id: batch.left_out for batch in read_admitted_data(project).batches
        }
    frames = []
    for batch in read_latest_snapshot(project).batches:
        is_skipped = ~ranges_to_mask([], batch.row_count)
        for rows in project.partition_store.iter_chunks(
            batch, columns=[schema.id or "", PARSE_ERROR]
        ):
            if schema.id in rows:
                is_skipped[rows.index] = ~(rows[schema.id].isin(ids) & rows[PARSE_ERROR].isna())
        is_excluded = ranges_to_mask(excluded_ranges.get(batch.id, []), batch.row_count)
        for rows in project.partition_store.iter_chunks(batch, is_skipped):
            flags = {_IS_EXCLUDED: is_excluded[rows.index]}
            frames.append(add_missing_feature_columns(rows, schema).assign(**flags))
    columns = [schema.id, *schema.features, _IS_EXCLUDED]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns)
