"""The flows' cron schedule. It is stored, so that a restart needs no arguments."""

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import tzlocal
from cronsim import CronSim, CronSimError

from oddmill.errors import SettingsError
from oddmill.io.files import read_json
from oddmill.project.context import Project

SCHEDULE_FILE = "schedule.json"


def resolve_schedule(project: Project, overrides: dict[str, str]) -> dict[str, str]:
    """Return `cron`, `monitor_cron` and `timezone` from `overrides`, the stored file or defaults.

    Raises:
        SettingsError: `cron` is missing, or a value is invalid.
    """
    path = project.paths.state / SCHEDULE_FILE
    stored_schedule = read_json(path) if path.exists() else {}
    schedule = {"monitor_cron": "0 * * * *"} | stored_schedule | overrides
    if "cron" not in schedule:
        raise SettingsError(
            "there is no stored schedule to resume; pass --cron", code="missing_option"
        )
    schedule.setdefault("timezone", tzlocal.get_localzone_name() or "UTC")
    for key in ("cron", "monitor_cron"):
        get_next_run_time(schedule, key)
    return schedule


def get_active_schedule(project: Project) -> dict[str, str] | None:
    """Return the schedule, with the `port` of Prefect's UI, if a runner or a pool executes it."""
    path = project.paths.state / SCHEDULE_FILE
    is_active = path.exists() and (project.services.work_pool or project.locks.is_held("schedule"))
    return read_json(path) if is_active else None


def format_schedule(schedule: dict[str, str], key: str, flow_name: str) -> str:
    """Return one line with the cron expression `schedule[key]` and its next run time."""
    next_time = f"{get_next_run_time(schedule, key):%Y-%m-%d %H:%M}"
    return f"{flow_name}: {schedule[key]!r} in {schedule['timezone']}, next at {next_time}"


def get_next_run_time(schedule: dict[str, str], key: str) -> datetime:
    """Return the next time that matches the cron expression `schedule[key]`.

    Raises:
        SettingsError: The expression or the time zone is invalid.
    """
    try:
        now = datetime.now(ZoneInfo(schedule["timezone"]))
    except ZoneInfoNotFoundError, ValueError:
        raise SettingsError(
            f"--timezone: {schedule['timezone']!r} is not an IANA time zone, such as Europe/Oslo",
            code="invalid_timezone",
        ) from None
    try:
        if len(schedule[key].split()) != 5:
            raise CronSimError("expected 5 fields")
        return next(CronSim(schedule[key], now))
    except (CronSimError, StopIteration) as error:
        raise SettingsError(
            f"--{key.replace('_', '-')} {schedule[key]!r} is not a cron expression: {error}",
            code="invalid_cron",
        ) from None
