"""The Prometheus metrics of the scoring server."""

from functools import cache
from typing import TYPE_CHECKING

import prometheus_client as prometheus

if TYPE_CHECKING:
    from oddmill.serving.service import ScoringService

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST

_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)


class ServerMetrics:
    """Request and prediction counters, and gauges that read `service` at each scrape."""

    def __init__(self, service: ScoringService) -> None:
        registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        latency = prometheus.Histogram(
            "oddmill_request_seconds",
            "Request latency.",
            ["path", "status"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        rows = prometheus.Counter("oddmill_rows", "Rows scored.", ["version"], registry=registry)
        alarms = prometheus.Counter(
            "oddmill_alarms", "Rows flagged.", ["version"], registry=registry
        )
        self._registry = registry
        self._get_latency_histogram = cache(latency.labels)
        self._get_row_counter = cache(rows.labels)
        self._get_alarm_counter = cache(alarms.labels)

        def get_champion_attribute(name: str) -> float:
            return getattr(service.model_loader.loaded_models.champion, name, 0)

        for name, description, get_value in (
            (
                "model_version",
                "The version of the champion.",
                lambda: get_champion_attribute("version"),
            ),
            (
                "false_alarm_budget",
                "The target fraction of normal rows that are flagged.",
                lambda: get_champion_attribute("false_alarm_rate"),
            ),
            (
                "degraded",
                "1 if a version cannot be loaded or the prediction log cannot be written.",
                lambda: bool(service.error_message),
            ),
        ):
            gauge = prometheus.Gauge(f"oddmill_{name}", description, registry=registry)
            gauge.set_function(get_value)

    def record_request(self, path: str, status: int, seconds: float) -> None:
        self._get_latency_histogram(path, status).observe(seconds)

    def record_predictions(self, version: int, row_count: int, alarm_count: int) -> None:
        self._get_row_counter(version).inc(row_count)
        self._get_alarm_counter(version).inc(alarm_count)

    def render_exposition(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return prometheus.generate_latest(self._registry)
