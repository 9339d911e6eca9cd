"""Synthetic anomalies from held-out rows, for evaluating detectors without labels."""

from collections.abc import Callable

import numpy as np

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.training.synthetic_anomalies import SyntheticAnomalies

type Columns = dict[str, np.ndarray]


class _AnomalyGenerator:
    """Has one method per family, which modifies `count` rows of `cells` in place.

    Except in the family `extreme`, new values are values that occur in the source.
    """

    def __init__(self, source: FeatureBatch, rng: np.random.Generator) -> None:
        self.rng = rng
        self.column_types = source.schema.features
        self.source_columns = source.get_columns()
        self.sorted_values: Columns = {}
        self.discrete_names: list[str] = []
        for name, column in self.source_columns.items():
            if self.column_types[name] == "number":
                present_values = np.sort(column[~np.isnan(column)])
                if len(present_values) and present_values[0] < present_values[-1]:
                    self.sorted_values[name] = present_values
            elif self.column_types[name] != "timestamp" and (column != column[0]).any():
                self.discrete_names.append(name)

    def _select_columns(self, names: list[str], count: int, share: float) -> Columns:
        """Return a row mask per column. Each row gets `share` of the columns, and at least one."""
        random_values = self.rng.random((len(names), count))
        return dict(
            zip(
                names,
                (random_values < share) | (random_values == random_values.min(axis=0)),
                strict=True,
            )
        )

    def _round_to_observed(self, name: str, values: np.ndarray) -> np.ndarray:
        """Round `values` to the nearest observed ones, so that a count remains an integer."""
        observed = self.sorted_values[name]
        right = observed.searchsorted(values).clip(1, len(observed) - 1)
        below = observed[right - 1]
        above = observed[right]
        nearest = np.where(values - below < above - values, below, above)
        return np.where(np.isnan(values), np.nan, nearest)

    def break_relations(self, cells: Columns, count: int) -> None:
        """Replace some columns by values from other rows."""
        for name, mask in self._select_columns(
            [*self.sorted_values, *self.discrete_names], count, 0.4
        ).items():
            cells[name][mask] = self.rng.choice(self.source_columns[name], mask.sum())

    def shift_values(self, cells: Columns, count: int) -> None:
        """Shift some columns by noise of two standard deviations, within their range."""
        for name, mask in self._select_columns(list(self.sorted_values), count, 0.25).items():
            step = 2 * self.sorted_values[name].std() * self.rng.standard_normal(mask.sum())
            cells[name][mask] = self._round_to_observed(name, cells[name][mask] + step)

    def exceed_range(self, cells: Columns, count: int) -> None:
        """Move one column slightly beyond its usual range."""
        for name, mask in self._select_columns(list(self.sorted_values), count, 0).items():
            low, high = np.quantile(self.sorted_values[name], [0.005, 0.995])
            excess = self.sorted_values[name].std() * self.rng.uniform(0.5, 2, mask.sum())
            is_upward = self.rng.random(mask.sum()) < 0.5
            cells[name][mask] = np.where(is_upward, high + excess, low - excess)

    def randomize_categories(self, cells: Columns, count: int) -> None:
        """Sample some categories uniformly and independently."""
        for name, mask in self._select_columns(self.discrete_names, count, 0.5).items():
            levels = np.array(
                list(dict.fromkeys(self.source_columns[name].tolist())),
                self.source_columns[name].dtype,
            )
            cells[name][mask] = self.rng.choice(levels, mask.sum())

    def create_clusters(self, cells: Columns, count: int) -> None:
        """Create small dense clusters that are off-centre in many columns."""
        group = np.arange(count) // 10
        for name, observed in self.sorted_values.items():
            centres = observed.mean() + 1.5 * observed.std() * self.rng.standard_normal(
                group[-1] + 1
            )
            noise = 0.2 * observed.std() * self.rng.standard_normal(count)
            cells[name][:] = self._round_to_observed(name, centres[group] + noise)

    def reverse_ranks(self, cells: Columns, count: int) -> None:
        """Reverse the rank of the value in some columns."""
        for name, mask in self._select_columns(list(self.sorted_values), count, 0.3).items():
            observed = self.sorted_values[name]
            cells[name][mask] = observed[::-1][
                observed.searchsorted(cells[name][mask]).clip(0, len(observed) - 1)
            ]


def make_synthetic_anomalies(
    source: FeatureBatch, count: int, seed: int, for_gate: bool = False
) -> SyntheticAnomalies:
    """Return up to `count` anomalies of each family that the columns of `source` allow.

    `for_gate` adds the family `mirror`, which model selection never sees.
    """
    generator = _AnomalyGenerator(source, np.random.default_rng(seed))
    # The keys are stored in leaderboards and MLflow metrics.
    families: dict[str, Callable[[Columns, int], None]] = {}
    if len(generator.sorted_values) + len(generator.discrete_names) > 1:
        families["relation"] = generator.break_relations
    if generator.discrete_names:
        families["combination"] = generator.randomize_categories
    if generator.sorted_values:
        families |= {
            "shift": generator.shift_values,
            "extreme": generator.exceed_range,
            "cluster": generator.create_clusters,
        }
        if for_gate:
            families["mirror"] = generator.reverse_ranks

    source_indices = generator.rng.permutation(np.arange(count * len(families)) % len(source))
    batch = source.take(source_indices)
    original_columns = source.take(source_indices).get_columns()
    cells = batch.get_columns()
    for family_index, perturb in enumerate(families.values()):
        perturb(
            {name: column[family_index * count :][:count] for name, column in cells.items()}, count
        )
    is_changed = np.zeros(len(source_indices), bool)
    for name, column in cells.items():
        is_changed |= (column != original_columns[name]) & (column == column)
    family_names = np.repeat(list(families), count)
    return SyntheticAnomalies(
        batch.take(is_changed), family_names[is_changed], source_indices[is_changed]
    )
