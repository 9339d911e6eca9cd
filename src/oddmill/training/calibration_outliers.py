"""Removes likely anomalies from the calibration scores, without breaking the false-alarm rate.

An anomaly among the calibration rows raises the threshold. But a removed row that is normal adds
to the false alarms, so the number removed depends on the evidence.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

# Fewer outlying rows than this are isolated anomalies, and not a recurring pattern.
MIN_PATTERN_ROWS = 10

_MAX_SHARE = 0.1
_MIN_GAP_SCALES = 2.0
# Shares of the `trees` detector's votes.
_MIN_PROBABLE_VOTE = 0.2
_PROBABLE_VOTE = 0.5
_CERTAIN_VOTE = 0.8
# Normal rows rarely exceed the upper fence of the votes at this rate.
_MIN_CONTAMINATION = 0.02


@dataclass(frozen=True)
class CalibrationRows:
    """The calibration rows' scores and metadata.

    Attributes:
        scores: The scores, of shape (n,).
        keys: The split keys. Rows with one key are not independent.
        is_trusted: Whether the row is known to be normal.
        sampled_share: The number of calibration rows divided by the number of all rows.
        has_labels: Whether training had labelled anomalies.
        has_random_labels: Whether any of those was not selected by a model or a person.
        anomaly_votes: Each row's similarity to those, from 0 to 1, if the trainer provides it.
    """

    scores: np.ndarray
    keys: np.ndarray
    is_trusted: np.ndarray
    sampled_share: float = 1.0
    has_labels: bool = False
    has_random_labels: bool = True
    anomaly_votes: np.ndarray | None = None


def find_calibration_outliers(rows: CalibrationRows) -> np.ndarray:
    """Return a mask of the calibration rows to remove.

    A few rows beyond a clear gap are isolated anomalies, and all are removed. Of other high scores
    every third is removed, which multiplies any false-alarm rate by 1.5 at most. More are removed
    only where they resemble labelled anomalies.
    """
    order = np.argsort(-rows.scores, kind="stable")
    separated_count = count_separated_scores(rows.scores[order])
    separated = order[:separated_count]
    remaining = order[separated_count:]
    median, high = np.quantile(rows.scores[remaining], [0.5, 0.9])
    suspected = remaining[rows.scores[remaining] > high + 3 * (high - median) + 0.1]

    is_outlier = np.zeros(len(order), bool)
    is_isolated = len(np.unique(rows.keys[separated])) < MIN_PATTERN_ROWS * rows.sampled_share
    if is_isolated or (rows.has_labels and rows.anomaly_votes is None):
        is_outlier[separated] = True
    else:
        suspected = np.concatenate([separated, suspected])
    if rows.anomaly_votes is not None:
        # Selected labels are no evidence that their type is common among the other rows.
        min_vote = _PROBABLE_VOTE
        if rows.has_random_labels:
            min_vote = _choose_vote_threshold(rows.anomaly_votes)
        probable = order[rows.anomaly_votes[order] > min_vote]
        is_outlier[np.delete(probable, np.s_[7::8])] = True
        is_outlier[rows.anomaly_votes > _CERTAIN_VOTE] = True
        suspected = suspected[~np.isin(suspected, probable)]
    # Equal scores come from equal rows, and a row that recurs exactly is presumed normal.
    suspected = suspected[~pd.Series(rows.scores[suspected].round(4)).duplicated(keep=False)]
    is_outlier[suspected[::3]] = True
    is_outlier &= ~rows.is_trusted
    # If most rows resemble the labelled ones, the votes do not identify anomalies.
    is_outlier[order[len(order) // 4 :]] = False
    return is_outlier


def _choose_vote_threshold(votes: np.ndarray) -> float:
    """Return the vote above which a row is probably an anomaly.

    A few labels give other anomalies of their type well under half of the votes. Such rows count
    only if they lie beyond the tail of the bulk, and are too many to belong to it.
    """
    median, high = np.quantile(votes, [0.5, 0.9])
    fence = float(np.clip(high + 2 * (high - median), _MIN_PROBABLE_VOTE, _PROBABLE_VOTE))
    return fence if (votes > fence).mean() >= _MIN_CONTAMINATION else _PROBABLE_VOTE


def count_separated_scores(sorted_scores: np.ndarray, max_share: float = _MAX_SHARE) -> int:
    """Return the number of top scores above a gap that is improbably wide for the tail below it.

    In an exponential tail, the expected gap below the i-th highest score is the scale divided by i.

    Args:
        sorted_scores: Scores in descending order.
        max_share: The maximum fraction of the scores to count.
    """
    window = max(15, len(sorted_scores) // 25)
    separated_count = 0
    gaps = -np.diff(sorted_scores)
    # Duplicate rows make most gaps zero. The floor keeps the other gaps from counting as wide.
    floor = (
        0.05
        + (sorted_scores[len(sorted_scores) // 10] - sorted_scores[len(sorted_scores) // 2]) / 10
    )
    for count in range(1, min(int(max_share * len(sorted_scores)), len(gaps) - window + 1)):
        scale = max(gaps[count : count + window] @ np.arange(1, window + 1) / window, floor)
        if gaps[count - 1] > _MIN_GAP_SCALES * scale:
            separated_count = count
    return separated_count
