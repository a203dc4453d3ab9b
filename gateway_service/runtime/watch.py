"""Finds the incidents that no error tells of: turns that are held up, and turns that the store has lost."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import structlog

from gateway_service.engines.pool import EnginePool
from gateway_service.errors import GatewayError, Unavailable
from gateway_service.runtime.attempts import Attempt
from gateway_service.runtime.incidents import IncidentLog
from gateway_service.runtime.receipts import Receipts
from gateway_service.runtime.replica import SessionCache
from gateway_service.sessions.incidents import UNHEARD
from gateway_service.stores.base import Store

log = structlog.get_logger()

POLL_SECONDS = 0.5
STALL_SECONDS = 1.0
# After trouble with the store, how long the replicas are given to write down what they know.
GRACE_SECONDS = 2.0
SESSIONS_AT_ONCE = 256


class Watch:
    def __init__(
        self,
        store: Store,
        sessions: SessionCache,
        engines: EnginePool,
        incidents: IncidentLog,
        receipts: Receipts,
    ) -> None:
        self._store, self._sessions, self._engines, self._incidents = store, sessions, engines, incidents
        self._receipts = receipts
        self._attempts: dict[str, set[Attempt]] = defaultdict(set)
        self._store_identity: str | None = None
        self._must_audit = False
        self._troubled_at = -math.inf

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._look_at_store()
        tasks = [
            asyncio.create_task(_repeat(job))
            for job in (self._watch_turns, self._watch_store, self._write_receipts)
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            with suppress(TimeoutError):
                async with asyncio.timeout(STALL_SECONDS):
                    await self._write_receipts()

    @contextmanager
    def over(self, attempt: Attempt) -> Iterator[None]:
        attempts = self._attempts[attempt.claim.session_id]
        attempts.add(attempt)
        try:
            yield
        finally:
            attempts.remove(attempt)
            if not attempts:
                del self._attempts[attempt.claim.session_id]

    def review(self, attempt: Attempt) -> None:
        """A turn's episode may time out at any moment, so one that is held up has an incident beforehand.

        It keeps that afterwards only while it has been held up for most of its time.
        """
        now, hold = time.time(), attempt.hold
        if cause := self._holding_up(attempt):
            hold.cause = cause
            hold.seconds += now - max(hold.reviewed_at, attempt.began_at)
        hold.reviewed_at = now
        if not hold.cause or (not cause and 2 * hold.seconds < now - attempt.began_at):
            self.release(attempt)
        elif hold.recorded != (hold.cause, attempt.request):
            hold.recorded = hold.cause, attempt.request
            self._incidents.record(attempt, hold.cause, hold.key)

    def release(self, attempt: Attempt) -> None:
        if attempt.hold.recorded:
            attempt.hold.recorded = None
            self._incidents.withdraw(attempt.claim, attempt.hold.key)

    def call_off(self, session_id: str, error: Callable[[], GatewayError]) -> None:
        """Ends this replica's turns of a session now. The others find out at their next keep-alive."""
        for attempt in self._attempts.get(session_id, ()):
            if not attempt.called_off.done():
                attempt.called_off.set_result(error())

    async def settle(self, session_id: str) -> None:
        """For a session just closed: this replica writes all that it knows, and the others get time to."""
        for attempt in self._attempts.get(session_id, ()):
            self.review(attempt)
            if attempt.turn_id and attempt.stage != "stored":
                self._incidents.record(attempt, UNHEARD)
        await self._look_at_store()
        await asyncio.sleep(max(0, self._troubled_at + GRACE_SECONDS - time.monotonic()))
        await self._sessions.audit(session_id)
        await self._incidents.write(session_id)

    def _holding_up(self, attempt: Attempt) -> str | None:
        if (began := attempt.store_wait_began) is not None and time.monotonic() - began > STALL_SECONDS:
            return "store"
        return "engine" if self._engines.holds_up(attempt.turn_id) else None

    async def _watch_turns(self) -> None:
        for attempts in self._attempts.values():
            for attempt in attempts:
                self.review(attempt)

    async def _watch_store(self) -> None:
        await self._look_at_store()
        if self._must_audit:
            self._must_audit = False
            if not await _for_each(self._sessions.ids(), self._sessions.audit):
                self._must_audit = True
        await _for_each(self._incidents.unwritten_sessions(), self._incidents.write)

    async def _write_receipts(self) -> None:
        await _for_each(self._receipts.unwritten_sessions(), self._receipts.write)

    async def _look_at_store(self) -> None:
        """Another server than before may lack the last turns."""
        try:
            async with asyncio.timeout(STALL_SECONDS):
                identity = await self._store.identity()
        except (Unavailable, TimeoutError):
            self._troubled_at = time.monotonic()
            return
        if self._store_identity not in (None, identity):
            self._must_audit = True
            self._troubled_at = time.monotonic()
        self._store_identity = identity


async def _for_each(session_ids: list[str], work: Callable[[str], Awaitable[None]]) -> bool:
    """Whether it was done for all. One shard of the store may be away while the others answer."""

    async def tried(session_id: str) -> bool:
        try:
            await work(session_id)
        except Unavailable:
            return False
        return True

    done: list[bool] = []
    for start in range(0, len(session_ids), SESSIONS_AT_ONCE):
        done += await asyncio.gather(*map(tried, session_ids[start : start + SESSIONS_AT_ONCE]))
    return all(done)


async def _repeat(job: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            await job()
        except Exception:
            log.exception("watch_failed")
