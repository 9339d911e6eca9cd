"""Limits how far the data may drift from the last manually approved version.

Slow poisoning is indistinguishable from drift, so only their sum can be bounded.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from oddmill.inference.feature_batch import FeatureBatch
from oddmill.inference.scorer import Scorer
from oddmill.registry.ledger.evidence import Regression
from oddmill.settings import GateSettings
from oddmill.validation.alarm_budget import is_significant_excess
from oddmill.validation.drift_correction import (
    estimate_column_shifts,
    estimate_median_shifts,
    score_without_column_drift,
)


def find_column_drift(
    approved: Scorer, newest: FeatureBatch, baselines: list[pd.DataFrame], policy: GateSettings
) -> Iterator[Regression]:
    """Yield a regression if a numeric column moved by over `policy.max_drift` standard deviations.

    Args:
        approved: The last version that a user approved.
        newest: The newest admitted rows of a table.
        baselines: The numeric columns of that version's newest rows, which give the standard
            deviations, and of each batch that a user accepted since.
        policy: The gate's settings.
    """
    newest = approved.conform_to_schema(newest)
    columns = pd.DataFrame(newest.numeric_values, columns=newest.schema.numeric_columns)
    shifts = [estimate_column_shifts(approved, newest)]
    for baseline in baselines:
        baseline = baseline.reindex(columns=columns.columns)
        shifts.append(estimate_median_shifts(newest.numeric_values, baseline.median().to_numpy()))
        # The median of a discrete column jumps by a level when the shares change a little.
        shifts.append((columns.mean() - baseline.mean()).to_numpy())
    distances = pd.DataFrame(shifts, columns=columns.columns).abs().min()
    distances = (distances / baselines[0].std()).dropna()
    if (distances > policy.max_drift).any():
        message = (
            f"{distances.idxmax()!r} has moved by {distances.max():.1f} standard deviations since"
            f" version {approved.version}, the last approved one (gate.max_drift is"
            f" {policy.max_drift:g})"
        )
        yield Regression(code="drift", version=approved.version, message=message)


def find_score_drift(
    approved: Scorer, newest: FeatureBatch, policy: GateSettings
) -> Iterator[Regression]:
    """Yield a regression if `approved` flags over `policy.max_drift_alarm_rate` of the rows.

    Shifts of a table's numeric columns are left to `find_column_drift`.
    """
    newest = approved.conform_to_schema(newest)
    scores = score_without_column_drift(approved, newest, approved.score_batch(newest))
    flags = approved.apply_threshold(scores)[1]
    limit = max(policy.max_drift_alarm_rate, 2 * approved.false_alarm_rate)
    significance_level = 1 - policy.confidence
    if is_significant_excess(
        np.count_nonzero(flags),
        len(flags),
        limit,
        significance_level,
        newest.schema.traits.dependence,
    ):
        message = (
            f"version {approved.version}, the last approved one, flags {flags.mean():.0%} of the"
            f" newest {newest.schema.traits.row_noun} (gate.max_drift_alarm_rate is {limit:g})"
        )
        yield Regression(code="drift", version=approved.version, message=message)
