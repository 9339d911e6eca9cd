"""The alarm rate over time, computed from the log's counts without decoding any block."""

from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from oddmill.inference.features import SECONDS_PER_DAY, SECONDS_PER_HOUR
from oddmill.monitoring.database import query_database
from oddmill.monitoring.log import PredictionLog
from oddmill.monitoring.log_files import get_file_change_token

_MAX_DAYS = 60
_MAX_HOURLY_PERIODS = 48


class AlarmRatePeriod(NamedTuple):
    """`start` is in Unix seconds. `versions` are those that made predictions in the period."""

    start: int
    row_count: int
    alarm_count: int
    versions: list[int]


def compute_alarm_rates(log: PredictionLog) -> tuple[int, list[AlarmRatePeriod]]:
    """Return the length of a period in seconds, and the periods with predictions, oldest first.

    The period is an hour if `log` spans up to two days, and otherwise a day.
    """
    hourly_counts = [
        row
        for path in log.list_daily_files()[:_MAX_DAYS]
        for row in _query_hourly_counts(path, get_file_change_token(path))
    ]
    hours = [row[0] for row in hourly_counts] or [0]
    last_hour = max(hours)
    is_hourly = last_hour - min(hours) < _MAX_HOURLY_PERIODS * SECONDS_PER_HOUR
    period_seconds = SECONDS_PER_HOUR if is_hourly else SECONDS_PER_DAY
    counts_by_start = defaultdict(list)
    for hour, *counts in hourly_counts:
        if hour > last_hour - _MAX_DAYS * SECONDS_PER_DAY:
            counts_by_start[hour - hour % period_seconds].append(counts)
    periods = []
    for start in sorted(counts_by_start):
        versions, row_counts, alarm_counts = zip(*counts_by_start[start], strict=True)
        periods.append(
            AlarmRatePeriod(start, sum(row_counts), sum(alarm_counts), sorted(set(versions)))
        )
    return period_seconds, periods


@lru_cache(maxsize=4 * _MAX_DAYS)
def _query_hourly_counts(path: Path, change_token: object) -> list[tuple[int, int, int, int]]:
    """Return (hour, version, rows, alarms) tuples. `change_token` only invalidates the cache."""
    query = (
        "SELECT CAST(at / ?1 AS INTEGER) * ?1 AS hour, version, sum(rows), sum(alarms) FROM blocks"
        " GROUP BY hour, version"
    )
    return list(query_database(path, query, SECONDS_PER_HOUR))
