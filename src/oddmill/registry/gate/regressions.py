"""Collects the regressions that require a manual decision on a challenger."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pandas as pd

from oddmill.dataset.rows import (
    BATCH_INDEX,
    DIGEST,
    PARSE_ERROR,
    get_anomaly_types,
    hash_with_occurrence,
)
from oddmill.dataset.snapshot import LABELS_ORIGIN, AdmittedBatch, AdmittedDataset, Batch
from oddmill.errors import DataError
from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.registry.batches import get_batch_decisions, get_segment_batch_id, read_latest_snapshot
from oddmill.registry.gate.column_sensitivity import find_lost_sensitivity
from oddmill.registry.gate.comparison import HoldoutSet
from oddmill.registry.gate.drift_limit import find_column_drift, find_score_drift
from oddmill.registry.gate.forgetting import ScoredBatch, find_lost_alarms, find_lost_labels
from oddmill.registry.ledger.evidence import Regression
from oddmill.registry.versions import Version, VersionRegistry
from oddmill.training.splits import Sample

_MAX_ADMITTED_BATCHES = 7
_MAX_BLOCKED_BATCHES = 10
_MAX_BATCH_ROWS = 2_000
_MAX_SCALE_ROWS = 10_000
_MIN_RECENT_ROWS = 300
_MIN_BATCH_ROWS = 20


class RegressionSearch:
    """Checks one challenger against the champion, the last approved version and the labels.

    Args:
        versions: The registry of the challenger's segment.
        challenger: The version under test.
        champion: The version that serves.
        admitted: The current admitted batches.
        rows: The segment's rows, sampled from `admitted`.
        holdout: The gate's rows, which replace whole batches unless the data is a table.
    """

    def __init__(
        self,
        versions: VersionRegistry,
        challenger: Scorer,
        champion: Version,
        admitted: AdmittedDataset,
        rows: pd.DataFrame,
        holdout: HoldoutSet,
    ) -> None:
        self.project = versions.project
        self.ledger = versions.ledger
        self.challenger = challenger
        self.champion = champion
        self.admitted = admitted
        self.rows = rows
        self.holdout = holdout
        self.schema = challenger.manifest.table
        self.is_table = self.schema.traits.has_independent_rows

    def find_regressions(self, approved: Version, seed: int) -> list[Regression]:
        """Return at most one regression of each code. `approved` may be the champion."""
        regressions: dict[str, Regression] = {}
        for version in {v.number: v for v in (self.champion, approved)}.values():
            for regression in self._compare_with(version.load_scorer(), approved, seed):
                regressions.setdefault(regression.code, regression)
        return list(regressions.values())

    def find_lost_labels(self, reference: Scorer) -> Iterator[Regression]:
        """Yield the labelled anomaly types on which the challenger is worse than `reference`."""
        if len(self._anomalies):
            yield from find_lost_labels(self.challenger, reference, self._anomalies, self._newest)

    @cached_property
    def accepted_batches(self) -> list[AdmittedBatch]:
        """The manually accepted batches that the champion was not trained on."""
        learned_ids = self.champion.read_admitted_data().training_batch_ids
        new_batches = [batch for batch in self.admitted.batches if batch.id not in learned_ids]
        statuses = self._get_statuses(new_batches)
        return [batch for batch in new_batches if statuses[batch.id] == "accepted"]

    def _compare_with(
        self, reference: Scorer, approved: Version, seed: int
    ) -> Iterator[Regression]:
        policy = self.project.settings.gate
        yield from self.find_lost_labels(reference)
        yield from find_lost_alarms(self.challenger, reference, self._scored_batches)
        if len(self._newest) < _MIN_BATCH_ROWS:
            return
        if self.is_table:
            numeric_columns = self._read_numeric_columns(
                approved.read_admitted_data().batches, _MAX_SCALE_ROWS
            )
            yield from find_lost_sensitivity(
                self.challenger, reference, self._newest, numeric_columns, seed
            )
        if reference.version == approved.number:
            if self.is_table:
                sources = [
                    approved.read_admitted_data().batches,
                    *([b] for b in self.accepted_batches),
                ]
                baselines = [
                    self._read_numeric_columns(batches, _MIN_RECENT_ROWS) for batches in sources
                ]
                yield from find_column_drift(reference, self._newest, baselines, policy)
            if not self.accepted_batches:
                yield from find_score_drift(reference, self._newest, policy)

    @cached_property
    def _anomalies(self) -> Sample:
        anomalies = self.rows[get_anomaly_types(self.rows, self.schema).astype(bool)]
        return self._make_sample(anomalies, self.schema.traits.max_gate_rows, self.rows)

    @cached_property
    def _recent_rows(self) -> list[tuple[AdmittedBatch, pd.DataFrame]]:
        """The sampled rows of the last batches, newest first."""
        indices = self.rows.groupby(BATCH_INDEX).indices
        numbers = [n for n in sorted(indices) if self.admitted.batches[n].origin != LABELS_ORIGIN]
        return [
            (self.admitted.batches[number], self.rows.iloc[indices[number]])
            for number in reversed(numbers[-_MAX_ADMITTED_BATCHES:])
        ]

    @cached_property
    def _newest(self) -> FeatureBatch:
        """The newest rows that are not labelled as anomalies."""
        sample = self.holdout.sample
        if self.is_table and self._recent_rows:
            sample = self._make_sample(
                _take_newest((rows for _, rows in self._recent_rows), _MIN_RECENT_ROWS)
            )
        return sample.feature_batch.take(~sample.is_anomalous)

    @cached_property
    def _scored_batches(self) -> list[ScoredBatch]:
        """Recent unlabelled rows, whether admitted or not. An accepted batch is exempt."""
        if not self.is_table:
            samples = [] if self.accepted_batches else [self.holdout.sample]
            batches = [self._score_batch("the holdout set", sample) for sample in samples]
        else:
            batches = [
                self._score_batch(f"batch {batch.id} ({batch.origin})", self._make_sample(rows))
                for batch, rows in self._recent_rows
                if batch not in self.accepted_batches
            ]
            for batch in self._find_blocked_batches():
                # A blocked batch may be from before a change of column types.
                with suppress(DataError):
                    sample = self._make_sample(self._read_rows(batch))
                    name = f"batch {batch.id} ({batch.origin})"
                    batches.append(self._score_batch(name, sample, is_blocked=True))
        return [batch for batch in batches if len(batch.features) >= _MIN_BATCH_ROWS]

    def _score_batch(self, name: str, sample: Sample, is_blocked: bool = False) -> ScoredBatch:
        features = sample.feature_batch.take(pd.isna(sample.anomaly_types))
        return ScoredBatch(name, features, self.challenger.score_batch(features), is_blocked)

    def _find_blocked_batches(self) -> list[Batch]:
        batches = [batch for batch in read_latest_snapshot(self.project).batches if batch.parts]
        statuses = self._get_statuses(batches)
        blocked = [batch for batch in batches if statuses[batch.id] in ("held", "excluded")]
        return blocked[-_MAX_BLOCKED_BATCHES:]

    def _get_statuses(self, batches: Sequence[Batch]) -> dict[str, str | None]:
        """For a segment, a decision on its share of a batch overrides that on the batch."""
        decisions = get_batch_decisions(self.ledger.for_segment(""), batches)
        statuses: dict[str, str | None] = {}
        for batch in batches:
            share_name = get_segment_batch_id(batch.id, self.ledger.segment)
            decision = decisions.get(share_name) or decisions.get(batch.id)
            statuses[batch.id] = decision.status if decision else None
        return statuses

    def _read_rows(self, batch: Batch) -> pd.DataFrame:
        excluded_rows = batch.left_out if isinstance(batch, AdmittedBatch) else ()
        rows = self.project.partition_store.sample_batch(batch, excluded_rows)
        if self.ledger.segment and self.schema.per in rows:
            rows = rows[rows[self.schema.per] == self.ledger.segment]
        return rows[rows[PARSE_ERROR].isna()]

    def _read_numeric_columns(self, batches: list[AdmittedBatch], min_rows: int) -> pd.DataFrame:
        """Return the numeric columns of the newest presumed normal rows of `batches`."""
        recent = [b for b in batches if b.origin != LABELS_ORIGIN][-_MAX_ADMITTED_BATCHES:]
        rows = _take_newest(map(self._read_rows, reversed(recent or batches)), min_rows)
        sample = self._make_sample(rows, _MAX_SCALE_ROWS)
        return pd.DataFrame(
            sample.feature_batch.numeric_values[~sample.is_anomalous],
            columns=self.schema.numeric_columns,
        )

    def _make_sample(
        self,
        rows: pd.DataFrame,
        max_rows: int = _MAX_BATCH_ROWS,
        context_rows: pd.DataFrame | None = None,
    ) -> Sample:
        indices = np.argsort(hash_with_occurrence(rows[DIGEST].to_numpy()))[:max_rows]
        return Sample.from_frame(rows.iloc[indices], self.schema, context_rows)


def _take_newest(frames: Iterable[pd.DataFrame], min_rows: int) -> pd.DataFrame:
    """Concatenate the first `frames`, until there are at least `min_rows` rows."""
    selected = []
    for rows in frames:
        selected.append(rows)
        if sum(map(len, selected)) >= min_rows:
            break
    return pd.concat(selected, ignore_index=True)
