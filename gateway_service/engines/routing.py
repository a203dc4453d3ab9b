"""Which worker gets a request next, and when to stop trying."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from time import monotonic

from gateway_service.engines.failures import Interrupted, Silent, WorkerFailure
from gateway_service.engines.worker import Worker
from gateway_service.errors import Unavailable

RANKS = {"ready": 0, "paused": 1, "silent": 2, "down": 3, "unfit": 4}
TRIES_A_WORKER = 3
# A request that crashes an engine must not go on to crash them all.
MAX_INTERRUPTIONS = 4


class Route:
    """The way of one generation through the workers."""

    def __init__(self, workers: Mapping[str, Worker], preferred: str | None, wait_seconds: float) -> None:
        self._workers, self._wait_seconds = workers, wait_seconds
        self._current = preferred or ""
        self._strikes: Counter[str] = Counter()
        self._interruptions = 0
        self._problem = "pool is empty: add a worker"
        self._pause = 0.0
        self._progressed_at = monotonic()

    async def next(self) -> Worker:
        if self._pause:
            await asyncio.sleep(self._pause)
        worker = self._workers.get(self._current)
        if not worker or not worker.keeps_sessions or self._strikes[worker.url] > 1:
            worker = self._least_loaded()
        self._current = worker.url
        return worker

    def answered(self, *, progressed: bool) -> None:
        if progressed:
            self._pause, self._progressed_at = 0.0, monotonic()
        elif monotonic() - self._progressed_at > self._wait_seconds:
            raise Unavailable("The engine keeps aborting the generation.")
        else:
            self._pause = min(1.0, self._pause * 2 + 0.02)

    def failed(self, failure: WorkerFailure) -> None:
        self._problem = str(failure)
        if isinstance(failure, Silent):
            raise self._unavailable()
        interrupted = isinstance(failure, Interrupted)
        self._strikes[self._current] += 1 if interrupted else TRIES_A_WORKER
        self._interruptions += interrupted
        self._pause = 0.1 * self._interruptions if interrupted else 0.0

    def _least_loaded(self) -> Worker:
        """One that is down is tried last rather than never, so its return is seen at once."""
        left = [worker for worker in self._workers.values() if self._strikes[worker.url] < TRIES_A_WORKER]
        if not left or self._interruptions >= MAX_INTERRUPTIONS:
            raise self._unavailable()
        return min(left, key=lambda w: (self._strikes[w.url], RANKS[w.state], w.in_flight, w.chosen_at))

    def _unavailable(self) -> Unavailable:
        return Unavailable(f"The engine {self._problem}.")
