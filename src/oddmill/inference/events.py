"""Merges consecutive alarms into events."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Event:
    """A run of alarms in one series or clip.

    Attributes:
        start: The time of the first alarm.
        end: The time of the last alarm.
        first: The row index of the first alarm.
        last: The row index of the last alarm.
        peak: The row index of the highest score.
        score: The highest score.
        p_value: The lowest p-value.
        count: The number of alarms.
    """

    start: float | np.datetime64
    end: float | np.datetime64
    first: int
    last: int
    peak: int
    score: float
    p_value: float
    count: int


def merge_alarms(
    times: np.ndarray,
    scores: np.ndarray,
    p_values: np.ndarray,
    is_anomaly: np.ndarray,
    gap: float | np.timedelta64 = 0,
) -> list[Event]:
    """Return the events of one series or clip, whose rows are sorted by `times`.

    `times` are numbers or datetime64. Alarms in consecutive rows are always merged, and others if
    they are at most `gap` apart.
    """
    alarms = np.flatnonzero(is_anomaly)
    if not len(alarms):
        return []
    intervals = np.diff(times[alarms])
    # The default gap needs the unit of datetime64 intervals.
    starts_event = (np.diff(alarms) > 1) & (intervals > (gap or np.zeros((), intervals.dtype)))
    return [
        Event(
            start=times[rows[0]],
            end=times[rows[-1]],
            first=int(rows[0]),
            last=int(rows[-1]),
            peak=int(rows[scores[rows].argmax()]),
            score=float(scores[rows].max()),
            p_value=float(p_values[rows].min()),
            count=len(rows),
        )
        for rows in np.split(alarms, np.flatnonzero(starts_event) + 1)
    ]


def make_events_frame(
    names: pd.Series,
    times: np.ndarray,
    results: pd.DataFrame,
    gap: float,
    max_interval: float = np.inf,
) -> pd.DataFrame:
    """Return the events of several series or clips, with one row per event.

    `names` and `times` are the series and the time of each row of `results`, in any order. `gap` is
    as in `merge_alarms`. No event spans two adjacent rows that are more than `max_interval` apart.
    The columns `first`, `last` and `peak` are positions in `results`.
    """
    import pandas as pd

    series = pd.factorize(names, use_na_sentinel=False)[0]
    order = np.lexsort([times, series])
    order = order[results["score"].notna().to_numpy()[order]]
    breaks = (np.diff(series[order]) != 0) | (np.diff(times[order]) > max_interval)
    scores = results["score"].to_numpy()
    p_values = results["p_value"].to_numpy()
    is_anomaly = results["is_anomaly"].to_numpy(bool, na_value=False)
    events: list[Event] = []
    for rows in np.split(order, np.flatnonzero(breaks) + 1):
        for event in merge_alarms(times[rows], scores[rows], p_values[rows], is_anomaly[rows], gap):
            events.append(
                replace(
                    event, first=rows[event.first], last=rows[event.last], peak=rows[event.peak]
                )
            )
    frame = pd.DataFrame(events, columns=[field.name for field in fields(Event)])
    frame = frame.astype(dict.fromkeys(["first", "last", "peak", "count"], int))
    frame.insert(0, names.name, names.array[frame["first"]], allow_duplicates=True)
    return frame.rename(columns={"count": "alarms"})
