"""The console's state across requests: caches, background jobs and subprocesses."""

import time
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from oddmill.console.background import BackgroundJobRunner, JobResult
from oddmill.console.subprocesses import SubprocessManager
from oddmill.console.templating import TEMPLATES
from oddmill.errors import OddmillError
from oddmill.inference.scorer import Scorer
from oddmill.labeling.annotations import AnnotationStore
from oddmill.labeling.queue import ReviewQueue
from oddmill.labeling.review import build_review_queue
from oddmill.monitoring.log import PredictionLog
from oddmill.monitoring.log_sync import download_recent_log
from oddmill.monitoring.rates import compute_alarm_rates
from oddmill.project.context import Project
from oddmill.project.paths import SETTINGS_FILE
from oddmill.registry.ledger.entries import State
from oddmill.registry.ledger.signing import Actor
from oddmill.registry.versions import Version, VersionRegistry
from oddmill.serving.access import ListenAddress

_MAX_CACHED_SCORERS = 4
_ANNOTATIONS_PER_QUEUE_REBUILD = 40


class Console:
    """The state of the console for the project in `root`. All request threads share it."""

    def __init__(self, root: Path, address: ListenAddress, is_read_only: bool) -> None:
        self.root = root
        self.address = address
        self.is_read_only = is_read_only
        self.jobs = BackgroundJobRunner()
        self.subprocesses = SubprocessManager(Project(root))
        self._scorers: dict[tuple[int, str], Scorer] = {}

    @cached_property
    def actor(self) -> str:
        return Actor.from_environment().name

    def open_registry(self) -> VersionRegistry:
        """Return the version registry, reopened if the settings file has changed."""
        return _open_registry(self.root, (self.root / SETTINGS_FILE).read_bytes())

    def get_scorer(self, version: Version) -> Scorer:
        """Return the scorer of `version`, through an LRU cache."""
        key = (version.number, version.registration.scorer)
        # The dictionary is replaced and never mutated, so that threads need no lock.
        cached = self._scorers
        scorer = cached.get(key) or version.load_scorer()
        other_items = [item for item in cached.items() if item[0] != key]
        self._scorers = dict([(key, scorer), *other_items][:_MAX_CACHED_SCORERS])
        return scorer

    def get_monitor_report(
        self, versions: VersionRegistry, state: State
    ) -> JobResult[dict[str, Any]]:
        """Return the last report of the monitor, with the alarm rate per period."""
        project = versions.project

        def compute_report() -> dict[str, Any]:
            # SciPy takes a second to import, which would delay the console's start.
            from oddmill.monitoring.check import check_production

            download_recent_log(project)
            period_seconds, periods = compute_alarm_rates(PredictionLog(project))
            budget = self.get_scorer(versions.get_active_version()).false_alarm_rate
            return check_production(versions) | {
                "budget": budget,
                "period_seconds": period_seconds,
                "periods": periods,
            }

        # The report's window ends now, so it expires even if nothing is logged.
        ttl_seconds = 60 if project.services.is_shared else 300
        inputs = (
            PredictionLog(project).get_change_token(),
            project.settings.monitor,
            time.time() // ttl_seconds,
        )
        key = ("monitor", state.champion, state.challenger)
        return self.jobs.get_latest_result(key, compute_report, inputs)

    def get_review_queue(
        self, versions: VersionRegistry, state: State
    ) -> JobResult[ReviewQueue | None]:
        """Return the last review queue that was built."""
        project = versions.project
        inputs = (
            PredictionLog(project).get_change_token(),
            state.champion,
            AnnotationStore(project).count_annotations() // _ANNOTATIONS_PER_QUEUE_REBUILD,
        )
        return self.jobs.get_latest_result(
            "queue",
            lambda: build_review_queue(project, self.get_scorer(versions.get_active_version())),
            inputs,
        )

    def warm_up(self) -> None:
        """Compile the templates and start the jobs. Errors are left for the pages to report."""
        for name in TEMPLATES.list_templates():
            TEMPLATES.get_template(name)
        with suppress(OddmillError):
            versions = self.open_registry()
            if (state := versions.ledger.get_state()).champion:
                self.get_monitor_report(versions, state)
                self.get_review_queue(versions, state)

    def close(self) -> None:
        self.subprocesses.close()
        self.jobs.close()


@lru_cache(maxsize=1)
def _open_registry(root: Path, settings_content: bytes) -> VersionRegistry:
    """`settings_content` serves only as part of the cache key."""
    return VersionRegistry(Project.open(root))
