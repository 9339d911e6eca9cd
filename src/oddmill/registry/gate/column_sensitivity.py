"""Finds a column of a table in which the challenger misses deviations that a reference flags."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.registry.ledger.evidence import Regression
from oddmill.validation.alarm_budget import flag_scores, get_common_rate
from oddmill.validation.drift_correction import estimate_column_shifts

# In standard deviations. Each is about twice the one two steps before it.
_DEVIATIONS = np.array([3, 4.5, 7, 10, 14, 20, 28])
_RANGE_DEVIATIONS = 7
_BASE_ROW_COUNT = 16
_MAX_COLUMNS = 256
_MIN_REFERENCE_RECALL = 0.9
_MIN_CHALLENGER_RECALL = 0.5


def find_lost_sensitivity(
    challenger: Scorer, reference: Scorer, features: FeatureBatch, approved: pd.DataFrame, seed: int
) -> Iterator[Regression]:
    """Yield a regression if the challenger needs over twice the deviation in some numeric column.

    Args:
        challenger: The version under test.
        reference: The version whose sensitivity must be retained.
        features: Recent rows that are presumed normal, in the challenger's schema.
        approved: The numeric columns of approved rows, which set the unit of the deviations.
        seed: Chooses the rows, and the columns of a very wide table.
    """
    rng = np.random.default_rng(seed)
    rate = get_common_rate(challenger, reference)
    # Each model sees the rows at its own training level, so drift is not taken for sensitivity.
    conformed = reference.conform_to_schema(features)
    shifted = replace(
        conformed,
        numeric_values=conformed.numeric_values - estimate_column_shifts(reference, conformed),
    )
    is_normal = ~flag_scores(reference, reference.score_batch(shifted), rate)
    indices = rng.permutation(np.flatnonzero(is_normal))[:_BASE_ROW_COUNT]
    if len(indices) < _BASE_ROW_COUNT:
        return
    # An indicator has no values between or beyond its two.
    scales = _compute_scales(approved.loc[:, approved.nunique() > 2])
    names = [name for name in conformed.schema.numeric_columns if scales.get(name, 0) > 0]
    for index in np.sort(rng.permutation(len(names))[:_MAX_COLUMNS]):
        name = names[index]
        offsets = np.outer([-1, 1], _DEVIATIONS) * scales[name]
        challenger_recall = _measure_recall(
            challenger, features.take(indices), name, offsets[:, 2:], rate
        )
        if (challenger_recall >= _MIN_CHALLENGER_RECALL).all():
            continue
        reference_recall = _measure_recall(
            reference, shifted.take(indices), name, offsets[:, :-2], rate
        )
        is_lost = (reference_recall >= _MIN_REFERENCE_RECALL) & (
            challenger_recall < _MIN_CHALLENGER_RECALL
        )
        if is_lost.any():
            sign_index, step = np.argwhere(is_lost)[0]
            message = (
                f"it flags {challenger_recall[sign_index, step]:.0%} of rows with {name!r}"
                f" changed by {offsets[sign_index, step + 2]:+.3g}, where version"
                f" {reference.version} flags {reference_recall[sign_index, step]:.0%} at"
                f" {offsets[sign_index, step]:+.3g}"
            )
            yield Regression(code="lost_sensitivity", version=reference.version, message=message)
            return


def _compute_scales(approved: pd.DataFrame) -> pd.Series:
    """Return each column's standard deviation, enlarged if the column has a heavy tail.

    The next sample of a heavy tail reaches a multiple of this one's range, so whether a model
    flags such values depends on its training sample. The tail ratio is 1 for a normal distribution.
    """
    deviations = approved.std()
    tail_ratios = (approved.max() - approved.min()) / (_RANGE_DEVIATIONS * deviations)
    return deviations * tail_ratios.clip(lower=1) ** 2


def _measure_recall(
    scorer: Scorer, features: FeatureBatch, name: str, offsets: np.ndarray, rate: float
) -> np.ndarray:
    """Return the flagged share of `features` with each of `offsets` added to column `name`."""
    perturbed = features.take(np.tile(np.arange(len(features)), offsets.size))
    column = perturbed.get_columns()[name]
    column[np.isnan(column)] = scorer.manifest.features.scalings[name].centre
    column += np.repeat(offsets, len(features))
    flags = flag_scores(scorer, scorer.score_batch(perturbed), rate)
    return flags.reshape(*offsets.shape, len(features)).mean(axis=-1)
