"""Two-sample tests, with effect sizes, of served rows against a reference."""

from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import pandas as pd
from scipy.stats import chi2, chi2_contingency, ks_2samp, kstwobign

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.features import SECONDS_PER_DAY, SECONDS_PER_HOUR

SIGNIFICANCE_LEVEL = 0.002

_MAX_CATEGORIES = 20
_MIN_CATEGORY_COUNT = 10


@dataclass(frozen=True)
class DistributionShift:
    """`effect_size` ranges from 0, for equal distributions, to 1, for no overlap."""

    effect_size: float
    p_value: float


def measure_numeric_shift(
    reference: np.ndarray, served: np.ndarray, dependence: int = 1
) -> DistributionShift:
    """Compare two samples with the Kolmogorov-Smirnov test, whose statistic is the effect size.

    A missing value counts as the highest value, so that a change in their rate is detected too.
    `dependence` consecutive rows count as one independent observation.
    """
    samples = (np.nan_to_num(sample, nan=np.inf) for sample in (reference, served))
    statistic = float(ks_2samp(*samples, method="asymp").statistic)
    # The p-value of `ks_2samp` assumes independent rows, so the effective sizes are applied here.
    scale = np.sqrt(dependence / len(reference) + dependence / len(served))
    return DistributionShift(statistic, float(kstwobign.sf(statistic / scale)))


def measure_categorical_shift(
    reference: np.ndarray, served: np.ndarray, dependence: int = 1
) -> DistributionShift:
    """Compare two samples with a chi-squared test. The effect size is the total variation distance.

    Rare categories are pooled. `dependence` consecutive rows count as one independent observation.
    """
    combined = pd.Series(np.concatenate([reference, served]), dtype="str").fillna("")
    frequencies = combined.value_counts()
    categories = frequencies[frequencies >= _MIN_CATEGORY_COUNT].index[:_MAX_CATEGORIES]
    # Code 0 is the pooled category.
    codes = np.split(categories.get_indexer(combined) + 1, [len(reference)])
    counts = np.array([np.bincount(sample, minlength=len(categories) + 1) for sample in codes])
    counts = counts[:, counts.sum(axis=0) > 0]
    distance = np.abs(counts[0] / len(reference) - counts[1] / len(served)).sum() / 2
    test = chi2_contingency(counts, correction=False)
    p_value = chi2.sf(test.statistic / dependence, max(test.dof, 1))
    return DistributionShift(float(distance), float(p_value))


def find_drifted_columns(
    reference: FeatureBatch, served: FeatureBatch, min_effect_size: float
) -> list[dict[str, object]]:
    """Return the columns with a significant shift of at least `min_effect_size`, largest first.

    Each has its name, the effect size, and summaries of `reference` (`then`) and `served` (`now`).
    """
    column_types = reference.schema.model_input_schema.features
    dependence = reference.schema.traits.dependence
    served_columns = served.get_columns()
    drifted: list[dict[str, object]] = []
    for name, reference_column in reference.drop_ordering_columns().get_columns().items():
        kind = column_types[name]
        served_column = served_columns[name]
        if kind == "timestamp":
            reference_column = reference_column % SECONDS_PER_DAY / SECONDS_PER_HOUR
            served_column = served_column % SECONDS_PER_DAY / SECONDS_PER_HOUR
        measure_shift = measure_categorical_shift if kind == "category" else measure_numeric_shift
        shift = measure_shift(reference_column, served_column, dependence)
        # With a Bonferroni correction for the number of columns.
        is_significant = shift.p_value < SIGNIFICANCE_LEVEL / len(column_types)
        if is_significant and shift.effect_size >= min_effect_size:
            drifted.append(
                {
                    "column": name,
                    "size": shift.effect_size,
                    "then": _summarize_column(reference_column, kind),
                    "now": _summarize_column(served_column, kind),
                }
            )
    return sorted(drifted, key=itemgetter("size"), reverse=True)


def _summarize_column(column: np.ndarray, kind: str) -> str:
    values = pd.Series(column).dropna()
    if values.empty:
        return "missing"
    if kind == "category":
        fractions = values.value_counts(normalize=True)
        summary = f"{fractions.iloc[0]:.0%} {fractions.index[0]!r}"
    elif kind == "boolean":
        summary = f"{values.mean():.0%} true"
    elif kind == "timestamp":
        summary = f"median hour {values.median():.3g}"
    else:
        summary = f"median {values.median():.4g} (mean {values.mean():.4g})"
    if len(values) < 0.995 * len(column):
        summary += f", {1 - len(values) / len(column):.0%} missing"
    return summary
