"""Converts annotations to labels, at the end of a review round and before each run."""

import csv
import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from oddmill.errors import DataError, StateError
from oddmill.labeling.annotations import Annotation, AnnotationStore
from oddmill.project.context import Project
from oddmill.registry.ledger.entries import Entry
from oddmill.registry.ledger.formatting import format_entry

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger("oddmill")


def commit_annotations(project: Project) -> Entry | None:
    """Record the pending annotations as labels. The caller must hold the run lock.

    Returns:
        The last ledger entry, if any. Annotations with the same columns share one entry and file.
    """
    store = AnnotationStore(project)
    pending = store.list_pending()
    if not pending:
        return None
    import pandas as pd

    from oddmill.labeling.store import record_labels

    frames = []
    for annotation in pending:
        if annotation.verdict == "skipped":
            continue
        try:
            frames.append(convert_annotation_to_label(project, annotation))
        except (DataError, StateError) as error:
            logger.info(f"Skipped the annotation of prediction {annotation.prediction_id}: {error}")
    actors = sorted({annotation.actor for annotation in pending})
    reason = f"reviewed in the console by {', '.join(actors)}"
    entry = None
    # Rows logged without their values are stored separately, so that an absent column is not read
    # as a missing value.
    for columns in dict.fromkeys(tuple(frame) for frame in frames):
        labels = pd.concat([frame for frame in frames if tuple(frame) == columns])
        entry = record_labels(project, labels, reason)
        logger.info(format_entry(entry.body))
    store.mark_recorded(pending)
    return entry


def convert_annotation_to_label(project: Project, annotation: Annotation) -> pd.DataFrame:
    """Return the label rows that `oddmill label` would read for `annotation` from a file."""
    from oddmill.labeling.label_files import PREDICTION_ID_COLUMN, read_labels

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "review.csv")
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(
                [[PREDICTION_ID_COLUMN, "label"], [annotation.prediction_id, annotation.verdict]]
            )
        labels, _ = read_labels(project, path, annotation.selection_reason == "random")
    return labels
