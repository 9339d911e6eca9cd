"""Classifies the outlying training rows of a table as contamination or recurring patterns."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oddmill.modalities.tabular.clusters import find_clusters
from oddmill.modalities.tabular.recurring_patterns import RowGroup, find_recurring_groups
from oddmill.settings import Settings
from oddmill.training.contamination import detect_contamination
from oddmill.training.splits import Sample


@dataclass(frozen=True)
class ContaminationMasks:
    """Masks of the rows of `sample`, each computed from `feature_matrix` on first use."""

    feature_matrix: np.ndarray
    sample: Sample
    settings: Settings

    @cached_property
    def is_contaminated(self) -> np.ndarray:
        """Likely anomalies, which the members with `excludes_contamination` do not train on."""
        return self._is_suspected & ~self.is_recurring

    @cached_property
    def is_excluded(self) -> np.ndarray:
        """The rows that no member trains on, regardless of `excludes_contamination`."""
        anomalous_groups = [group for group in self._groups if group.is_anomalous]
        return (self._is_clustered & ~self.is_recurring) | self._merge_groups(anomalous_groups)

    @property
    def is_trusted(self) -> np.ndarray:
        """The rows that are neither contamination nor labelled anomalies."""
        return ~self.is_contaminated & ~self.sample.is_anomalous

    @cached_property
    def is_recurring(self) -> np.ndarray:
        """The rows in `patterns`."""
        return self._merge_groups(self.patterns)

    @property
    def patterns(self) -> list[RowGroup]:
        """The groups of outlying rows that are frequent enough to be learned as normal."""
        return [group for group in self._groups if not group.is_anomalous]

    @cached_property
    def _groups(self) -> list[RowGroup]:
        return find_recurring_groups(
            self.feature_matrix, self._is_suspected, self.sample.is_anomalous
        )

    @property
    def _is_suspected(self) -> np.ndarray:
        return self._is_top_ranked | self._is_clustered

    @cached_property
    def _is_top_ranked(self) -> np.ndarray:
        mask = np.zeros(len(self.sample), bool)
        if not self.settings.assume_clean:
            is_normal = ~self.sample.is_anomalous
            is_unlabelled = ~self.sample.is_known_normal[is_normal]
            mask[is_normal] = detect_contamination(
                self.feature_matrix[is_normal], is_unlabelled, self.settings.seed
            )
        return mask

    @cached_property
    def _is_clustered(self) -> np.ndarray:
        """The rows of anomalous clusters that are not top-ranked.

        If any member trained on them, their scores would overlap those of the calibration rows.
        """
        mask = np.zeros(len(self.sample), bool)
        is_normal = ~self.sample.is_anomalous
        is_eligible = is_normal & ~self.sample.is_known_normal & ~self._is_top_ranked
        is_enabled = self.settings.training.drop_clusters and not self.settings.assume_clean
        if is_enabled and is_eligible.any():
            mask[is_normal] = find_clusters(self.feature_matrix[is_normal], self.settings.seed)
        return mask & is_eligible

    def _merge_groups(self, groups: list[RowGroup]) -> np.ndarray:
        mask = np.zeros(len(self.sample), bool)
        for group in groups:
            mask |= group.is_member
        return mask
