"""The way of one request through the workers: which is tried next, and when to stop."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from time import monotonic

from gateway_service.engines.base import Generation
from gateway_service.engines.failures import Interrupted, Overloaded, Refused, WorkerFailure
from gateway_service.engines.link import Removed, TimedOut
from gateway_service.engines.profile import Profile
from gateway_service.engines.waiting import Wait
from gateway_service.engines.worker import Worker, probe_all
from gateway_service.errors import (
    Conflict,
    ContextOverflow,
    EngineBusy,
    EngineFault,
    FallenBack,
    GatewayError,
    InvalidRequest,
    Unavailable,
    UnknownAdapter,
)

TRIES_A_WORKER = 3
# A request that crashes an engine must not go on to crash them all.
MAX_MISHAPS = 4
MAX_EMPTY_ABORTS = 3
MAX_PAUSE_SECONDS = 0.4

Setback = WorkerFailure | EngineFault | FallenBack | Conflict | InvalidRequest
SETBACKS = (WorkerFailure, EngineFault, FallenBack, Conflict, InvalidRequest)
"""What another worker may not meet. The last two can come of this worker's adapters or flags."""


class Failover:
    def __init__(
        self, workers: Mapping[str, Worker], preferred: str | None, wait_seconds: float, wait: Wait
    ) -> None:
        self._workers, self._wait_seconds, self.wait = workers, wait_seconds, wait
        self._current = workers.get(preferred or "")
        self._strikes: Counter[Worker | None] = Counter()
        self._empty_aborts: Counter[Worker | None] = Counter()
        self._mishaps = self._overloads = 0
        self._setbacks: list[Setback] = []
        self._refusals: dict[Worker, Refused] = {}
        self._pause = 0.0
        self._progressed_at = monotonic()
        self._absent: set[Worker | None] = set()
        """Those that this request found down, unfit, without the weights, or not yet back in full."""

    @property
    def is_held_up(self) -> bool:
        worker = self._current
        is_unready = worker is not None and (worker.health.state != "ready" or worker.retired_at is not None)
        return is_unready or self.wait.has_begun

    async def next(self, generation: Generation | None = None) -> Worker:
        if self._pause:
            await asyncio.sleep(self._pause)
        worker = self._current
        is_of_no_use = self._strikes[worker] > 1 or self._empty_aborts[worker] >= MAX_EMPTY_ABORTS
        if not worker or worker.retired_at or not worker.keeps_sessions or is_of_no_use:
            await self._outwait(generation)
            worker = self._current = self._least_loaded()
        return worker

    async def profile_of(self, worker: Worker) -> Profile | None:
        """None if it fails its check, for which this request is not to blame."""
        try:
            return await worker.known_profile()
        except WorkerFailure as failure:
            self._note(failure, strikes=TRIES_A_WORKER)
            return None

    def answered(self, *, progressed: bool) -> None:
        if progressed:
            self._pause, self._progressed_at = 0.0, monotonic()
            self._empty_aborts.clear()
            # Another worker has shown that the request was in order.
            while self._refusals:
                worker, refusal = self._refusals.popitem()
                worker.health.failed(str(refusal))
        elif monotonic() - self._progressed_at > self._wait_seconds:
            raise Unavailable("The engine keeps aborting the generation.")
        else:
            self._pause = min(1.0, self._pause * 2 + 0.02)
            self._empty_aborts[self._current] += 1

    def failed(self, setback: Setback) -> None:
        if isinstance(setback, ContextOverflow):
            raise setback
        if isinstance(setback, Refused) and self._current:
            self._refusals[self._current] = setback
        if self.wait.has_begun and isinstance(setback, Overloaded | UnknownAdapter):
            # A worker that comes back meets all the turns that waited, and may have yet to get its adapters.
            self._note(setback, strikes=TRIES_A_WORKER)
            self._absent.add(self._current)
            return
        if not isinstance(setback, Interrupted):
            self._note(setback, strikes=TRIES_A_WORKER)
            self._mishaps += self._may_be_to_blame(setback)
            return
        self._note(setback, strikes=1)
        self._pause = min(0.1 * len(self._setbacks), MAX_PAUSE_SECONDS)
        if not isinstance(setback, Overloaded):
            self._mishaps += 1
        elif self._strikes[self._current] > 1:
            self._overloads += 1
        else:
            # A worker's first refusal for want of room has done no harm, and there may be many such workers.
            self._current = None

    def _may_be_to_blame(self, setback: Setback) -> bool:
        """Not where the worker is away, lacks something, or has failed other requests too."""
        if isinstance(setback, FallenBack | Conflict | InvalidRequest):
            return isinstance(setback, Refused)
        worker = self._current
        return worker is not None and worker.health.state == "ready" and worker.health.failures == 1

    def _note(self, setback: Setback, *, strikes: int) -> None:
        if isinstance(setback, TimedOut):
            raise Unavailable(f"The engine {setback}.")
        if not isinstance(setback, Removed):
            self._setbacks.append(setback)
            self._strikes[self._current] += strikes
        worker = self._current
        if isinstance(setback, FallenBack) or (worker and worker.health.state in ("down", "unfit")):
            self._absent.add(worker)
        self._pause = 0.0

    def _candidates(self) -> list[Worker]:
        if self._mishaps + self._overloads >= MAX_MISHAPS:
            return []
        return [worker for worker in self._workers.values() if self._strikes[worker] < TRIES_A_WORKER]

    async def _is_in_outage(self) -> bool:
        """A worker that is in order and yet refused the request would do so again, so that is no outage."""
        workers = list(self._workers.values())
        if any(isinstance(setback, WorkerFailure) for setback in self._setbacks):
            # One that is going down can refuse requests before a probe has shown it.
            await probe_all(worker for worker in workers if not self._is_away(worker))
        present = [worker for worker in workers if not self._is_away(worker)]
        is_one_away = not workers or len(present) < len(workers)
        return is_one_away and all(worker.health.state == "failing" for worker in present)

    def _is_away(self, worker: Worker) -> bool:
        return worker in self._absent or worker.health.state not in ("ready", "failing")

    def _least_loaded(self) -> Worker:
        """One that is down or failing is tried last rather than never, so its return is seen at once."""
        if not (left := self._candidates()):
            raise self._verdict()
        strikes, aborts = self._strikes, self._empty_aborts
        return min(left, key=lambda w: (strikes[w], w.health.rank, aborts[w], w.in_flight, w.chosen_at))

    async def _outwait(self, generation: Generation | None) -> None:
        """All are tried afresh after a wait, also when its time is up, so an error has the latest cause."""
        if self._candidates() or self._mishaps >= MAX_MISHAPS or not self.wait.has_time:
            return
        if await self._is_in_outage():
            await self.wait.until(lambda: any(w.may_serve(generation) for w in self._workers.values()))
            self._progressed_at, self._overloads = monotonic(), 0
            for forgotten in (self._strikes, self._setbacks, self._absent):
                forgotten.clear()

    def _verdict(self) -> GatewayError:
        """A conflict is final only if every worker has it: else a retry may work."""
        if not self._setbacks:
            return Unavailable("The engine pool is empty: add a worker.")
        for telling in (EngineFault, InvalidRequest, FallenBack):
            if found := [one for one in self._setbacks if isinstance(one, telling)]:
                return found[-1]
        failures = [one for one in self._setbacks if isinstance(one, WorkerFailure)]
        conflicts = [one for one in self._setbacks if isinstance(one, Conflict)]
        if not failures:
            return conflicts[-1]
        is_busy = isinstance(failures[-1], Overloaded) and not self.is_held_up
        kind = EngineBusy if is_busy else Unavailable
        return kind(" ".join([f"The engine {failures[-1]}.", *map(str, conflicts[-1:])]))
