"""Prometheus metrics, which the processes of one replica share through a folder, and JSON logs."""

import logging
import os
import sys

import msgspec
import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

GATEWAY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
ENGINE_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.sessions = self._counter("sessions", "Sessions created, finalized and aborted", "event")
        self.turns = self._counter("turns", "Turns stored")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of stored turns")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens found in the engine's cache")
        self.sampled_tokens = self._counter("sampled_tokens", "Sampled tokens of stored turns")
        self.resumed_tokens = self._counter("resumed_tokens", "Sampled tokens carried over an abort")
        self.dropped_tokens = self._counter("dropped_tokens", "Sampled tokens in no row", "reason")
        self.cut_replies = self._counter("cut_replies", "Replies that the token cap ended")
        self.parse_failures = self._counter("parse_failures", "Replies with a malformed tool call")
        self.forks = self._counter("forks", "Turns that began another row", "cause")
        self.notes = self._counter("notes", "Turns in which what the agent sent was changed", "note")
        self.errors = self._counter("errors", "Requests that failed", "code")
        self.hang_ups = self._counter("hang_ups", "Turns whose agent left before the reply")
        self.engine_failures = self._counter("engine_failures", "Requests to a worker that came to nothing")
        self.healthy_engines = Gauge(
            "gateway_healthy_engines",
            "Usable workers",
            registry=self._registry,
            multiprocess_mode="mostrecent",
        )
        self.waiting_turns = Gauge(
            "gateway_waiting_turns",
            "Turns that wait for a worker to come back",
            registry=self._registry,
            multiprocess_mode="sum",
        )
        self.gateway_seconds = self._histogram(
            "overhead", "A turn's time outside the engine", GATEWAY_BUCKETS
        )
        self.engine_seconds = self._histogram("engine", "A turn's time in the engine", ENGINE_BUCKETS)

    def exposition(self) -> bytes:
        if SHARED_FOLDER_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        everyone = CollectorRegistry()
        multiprocess.MultiProcessCollector(everyone)  # type: ignore[no-untyped-call]
        return generate_latest(everyone)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"gateway_{name}", meaning, labels, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"gateway_{name}_seconds", meaning, buckets=buckets, registry=self._registry)


def configure_logging(level: str) -> None:
    """One JSON object a line, on standard error."""
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(
                lambda event, default: msgspec.json.encode(event, enc_hook=default)
            ),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.BytesLoggerFactory(sys.stderr.buffer),
        cache_logger_on_first_use=True,
    )
