"""The review queue, which selects the next prediction to annotate.

Most turns select a high score. Each annotation raises the priority of rows near a confirmed
anomaly, or lowers that of rows near a false alarm. The other turns select a row at the threshold
or a random row. Only the random rows are an unbiased sample that the gate can use.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from oddmill.labeling.annotations import Annotation, SelectionReason

_TOP_TURNS: tuple[SelectionReason, ...] = ("top",) * 4
SELECTION_CYCLE: tuple[SelectionReason, ...] = (*_TOP_TURNS, "uncertain", *_TOP_TURNS, "random") * 2

_HIGHEST_SCORE_INTERVAL = 10
_SHORTLIST_SIZE = 500
_THRESHOLD_RANK_MARGIN = 50
_MAX_FEEDBACK_ANNOTATIONS = 100
_FALSE_ALARM_PENALTY = 12.0
# Smaller than the penalty, so that more than one type of anomaly is found.
_ANOMALY_BONUS = 4.0
_NEIGHBORHOOD_FRACTION = 0.05


class ReviewItem(NamedTuple):
    """A prediction to show to the reviewer."""

    prediction_id: str
    selection_reason: SelectionReason
    score: float


class ReviewQueue:
    """Selects from a shortlist of the predictions, which `prediction_ids` lists.

    Args:
        display_names: The display name of each of n predictions, by prediction id.
        results: Shape (n, 3): score, p-value and flag.
        get_embeddings: Returns the embeddings of the rows at some indices, or None if unavailable.
        annotated_ids: The predictions that are annotated already.
        spacing: Rows within this distance of an annotated row show the same event, and are
            selected only when no others remain.
    """

    def __init__(
        self,
        display_names: dict[str, str | None],
        results: np.ndarray,
        get_embeddings: Callable[[np.ndarray], np.ndarray | None],
        annotated_ids: Iterable[str] = (),
        spacing: int = 0,
    ) -> None:
        all_ids = list(display_names)
        self.row_count = len(all_ids)
        self.alarm_count = int(results[:, 2].sum())
        # Scores differ between versions, but p-values are comparable.
        order = np.lexsort([-results[:, 0], results[:, 1]])
        annotated = set(annotated_ids)
        annotated_rows = np.array([row for row, id_ in enumerate(all_ids) if id_ in annotated], int)
        sample_size = _SHORTLIST_SIZE * (1 + spacing // 8) + len(annotated_rows)
        random_rows = np.random.default_rng(0).permutation(self.row_count)[:sample_size]
        top_rows = order[: len(random_rows)]
        first_rank = max(self.alarm_count - _THRESHOLD_RANK_MARGIN, 0)
        threshold_rows = order[first_rank : self.alarm_count + _THRESHOLD_RANK_MARGIN]
        rows = np.unique(np.concatenate([top_rows, threshold_rows, random_rows, annotated_rows]))

        self.prediction_ids = [all_ids[row] for row in rows]
        self.display_names = {id_: display_names[id_] for id_ in self.prediction_ids}
        # An index refers to the shortlist, and a row to all predictions.
        self._index_by_id = {id_: index for index, id_ in enumerate(self.prediction_ids)}
        self._rows = rows
        self._results = results[rows]
        self._ranks = np.argsort(order)[rows]
        self._random_indices = rows.searchsorted(random_rows)
        self._embeddings = get_embeddings(rows)
        self._spacing = spacing
        self._get_similarities = cache(self._compute_similarities)

    def select_next_item(
        self, annotations: Mapping[str, Annotation], turn: int
    ) -> ReviewItem | None:
        """Return the item for this `turn`, or None if the whole shortlist is annotated.

        `annotations` are those of `prediction_ids`, oldest first.
        """
        is_eligible = self._get_unannotated_mask(annotations)
        if not is_eligible.any():
            return None
        if (is_distant := self._get_distant_mask(annotations)).any():
            is_eligible = is_distant
        reason = SELECTION_CYCLE[turn % len(SELECTION_CYCLE)]
        if reason == "random":
            if item := next(self._iter_random_items(annotations), None):
                return item
            return self._select_best(self._compute_priorities(annotations), is_eligible, "top")
        if reason == "uncertain":
            priorities = -np.abs(self._ranks + 0.5 - self.alarm_count)
        elif turn % _HIGHEST_SCORE_INTERVAL == 0:
            # Feedback must not suppress the highest alarm indefinitely.
            priorities = -self._ranks
        else:
            priorities = self._compute_priorities(annotations)
        return self._select_best(priorities, is_eligible, reason)

    def get_unreviewed_alarms(
        self, annotations: Mapping[str, Annotation], max_items: int
    ) -> tuple[int, list[ReviewItem]]:
        """Return the number of alarms that are not in `annotations`, and the top `max_items`."""
        is_unannotated = self._get_unannotated_mask(annotations)
        is_alarm = self._results[:, 2] > 0
        indices = np.flatnonzero(is_unannotated & is_alarm)
        top_indices = indices[np.argsort(self._ranks[indices])[:max_items]]
        unreviewed_count = self.alarm_count - int((is_alarm & ~is_unannotated).sum())
        return unreviewed_count, [self._make_item(index, "top") for index in top_indices]

    def _get_unannotated_mask(self, annotations: Mapping[str, Annotation]) -> np.ndarray:
        mask = np.ones(len(self.prediction_ids), bool)
        mask[[self._index_by_id[id_] for id_ in annotations]] = False
        return mask

    def _get_distant_mask(self, annotations: Mapping[str, Annotation]) -> np.ndarray:
        """Return a mask of the rows with no annotated row within `spacing`."""
        annotated_rows = np.sort(self._rows[[self._index_by_id[id_] for id_ in annotations]])
        starts = annotated_rows.searchsorted(self._rows - self._spacing)
        return starts == annotated_rows.searchsorted(self._rows + self._spacing, "right")

    def _iter_random_items(self, annotations: Mapping[str, Annotation]) -> Iterator[ReviewItem]:
        """A row that was shown for its score stays eligible, or the sample would lack alarms."""
        for index in self._random_indices:
            annotation = annotations.get(self.prediction_ids[index])
            if annotation is None or (
                annotation.selection_reason != "random" and annotation.verdict != "skipped"
            ):
                yield self._make_item(index, "random")

    def _compute_priorities(self, annotations: Mapping[str, Annotation]) -> np.ndarray:
        """Approximate the log odds of an anomaly from each row's rank and nearby annotations."""
        priorities = -np.log(self._ranks + 1 + 0.01 * self.row_count)
        if self._embeddings is None:
            return priorities
        similarities = {verdict: [np.zeros(len(priorities))] for verdict in ("normal", "anomalous")}
        for annotation in list(annotations.values())[-_MAX_FEEDBACK_ANNOTATIONS:]:
            if annotation.verdict in similarities:
                index = self._index_by_id[annotation.prediction_id]
                similarities[annotation.verdict].append(self._get_similarities(index))
        bonus = _ANOMALY_BONUS * np.max(similarities["anomalous"], 0)
        penalty = _FALSE_ALARM_PENALTY * np.sum(similarities["normal"], 0)
        return priorities + bonus - penalty

    def _compute_similarities(self, index: int) -> np.ndarray:
        """Return each row's similarity to `index` in (0, 1]. It uses ranks, so needs no scale."""
        assert self._embeddings is not None
        distances = np.linalg.norm(self._embeddings - self._embeddings[index], axis=1)
        distance_ranks = np.sort(distances).searchsorted(distances)
        return np.exp(-distance_ranks / (_NEIGHBORHOOD_FRACTION * len(distance_ranks)))

    def _select_best(
        self, priorities: np.ndarray, is_eligible: np.ndarray, reason: SelectionReason
    ) -> ReviewItem:
        return self._make_item(int(np.where(is_eligible, priorities, -np.inf).argmax()), reason)

    def _make_item(self, index: int, reason: SelectionReason) -> ReviewItem:
        return ReviewItem(self.prediction_ids[index], reason, float(self._results[index, 0]))
