"""Writes failed requests into their sessions: at once if it can, and otherwise when the store is back."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

import structlog

from gateway_service.engines.pool import EnginePool
from gateway_service.errors import Conflict, InvalidRequest, Unavailable, UnknownSession
from gateway_service.runtime.attempts import Attempt, Claim, Outline
from gateway_service.runtime.replica import SessionCache
from gateway_service.sessions.incidents import UNHEARD, Incident, encode_incident
from gateway_service.sessions.turns import Header, Turn, decode_header
from gateway_service.stores.base import Store

log = structlog.get_logger()

POLL_SECONDS = 0.5
STALL_SECONDS = 1.0
# After trouble with the store, how long the replicas are given to write down what they know.
GRACE_SECONDS = 2.0
MAX_UNWRITTEN_BYTES = 64 * 2**20
ENTRY_BYTES = 1024
SESSIONS_AT_ONCE = 256


class _Failure(NamedTuple):
    """Equal for an agent's retries of one request."""

    claim: Claim
    cause: str
    request: bytes | Outline
    known_turns: int
    turn_id: str

    @property
    def size(self) -> int:
        return (
            ENTRY_BYTES + len(self.request) + sum(map(len, (self.claim.session_id, *(self.claim.keys or ()))))
        )


class IncidentLog:
    def __init__(self, store: Store, sessions: SessionCache, engines: EnginePool) -> None:
        self._store, self._sessions, self._engines = store, sessions, engines
        self._unwritten: dict[str, dict[_Failure, float]] = {}
        self._unwritten_bytes = 0
        self._attempts: dict[str, set[Attempt]] = defaultdict(set)
        self._store_identity: str | None = None
        self._must_audit = False
        self._troubled_at = -math.inf
        sessions.on_lost = self._record_lost

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._look_at_store()
        tasks = [asyncio.create_task(_repeat(job)) for job in (self._watch_turns, self._watch_store)]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    @contextmanager
    def watching(self, attempt: Attempt) -> Iterator[None]:
        """A turn that is held up gets an incident at once, since its episode may time out at any moment."""
        attempts = self._attempts[attempt.claim.session_id]
        attempts.add(attempt)
        try:
            yield
        finally:
            attempts.remove(attempt)
            if not attempts:
                del self._attempts[attempt.claim.session_id]

    def record(self, attempt: Attempt, cause: str) -> None:
        if cause not in attempt.recorded:
            attempt.recorded.add(cause)
            turn_id = attempt.turn_id if cause == UNHEARD else ""
            self._keep(
                _Failure(attempt.claim, cause, attempt.request, attempt.known_turns, turn_id),
                attempt.began_at,
            )

    def record_hold_up(self, attempt: Attempt) -> None:
        if (began := attempt.store_wait_began) is not None and time.monotonic() - began > STALL_SECONDS:
            self.record(attempt, "store")
        if self._engines.holds_up(attempt.turn_id):
            self.record(attempt, "engine")

    async def write_soon(self, session_id: str) -> None:
        """So that an agent hears of a failure only when every replica can know of it."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(STALL_SECONDS):
                await self._write(session_id)

    async def settle(self, session_id: str) -> None:
        """Before a session is judged: all that this replica knows is written, and others have had time to."""
        await self._look_at_store()
        await asyncio.sleep(max(0, self._troubled_at + GRACE_SECONDS - time.monotonic()))
        for attempt in self._attempts.get(session_id, ()):
            self.record_hold_up(attempt)
        await self._sessions.audit(session_id)
        await self._write(session_id)

    def _record_lost(self, session_id: str, turn: Turn) -> None:
        self._keep(_Failure(Claim(session_id), "store", turn.request, 0, ""), time.time())

    def _keep(self, failure: _Failure, began_at: float) -> None:
        if (
            isinstance(failure.request, Outline)
            and self._unwritten_bytes + failure.size > MAX_UNWRITTEN_BYTES / 2
        ):
            failure = failure._replace(request=b"")
        session_id = failure.claim.session_id
        if failure not in self._unwritten.get(session_id, ()):
            if self._unwritten_bytes + failure.size > MAX_UNWRITTEN_BYTES:
                log.error("incident_dropped", session_id=session_id[:128], cause=failure.cause)
                return
            self._unwritten_bytes += failure.size
        self._unwritten.setdefault(session_id, {})[failure] = began_at

    async def _write(self, session_id: str) -> None:
        if not (failures := dict(self._unwritten.get(session_id, {}))):
            return
        # A session that is gone needs no record, and one of a later format has a key that cannot be checked.
        with suppress(UnknownSession, Conflict):
            header = decode_header((await self._store.counts(session_id)).header)
            incidents = [_incident(failure, began_at, header) for failure, began_at in failures.items()]
            if encoded := {one.key: encode_incident(one) for one in incidents if one}:
                await self._store.add_incidents(session_id, header.api_key, encoded)
        self._forget(session_id, failures)

    def _forget(self, session_id: str, written: dict[_Failure, float]) -> None:
        unwritten = self._unwritten.get(session_id, {})
        for failure, began_at in written.items():
            if unwritten.get(failure) == began_at:
                del unwritten[failure]
                self._unwritten_bytes -= failure.size
        if not unwritten:
            self._unwritten.pop(session_id, None)

    async def _watch_turns(self) -> None:
        for attempts in self._attempts.values():
            for attempt in attempts:
                self.record_hold_up(attempt)

    async def _watch_store(self) -> None:
        await self._look_at_store()
        if self._must_audit:
            self._must_audit = False
            self._must_audit |= not await _for_each(self._sessions.ids(), self._sessions.audit)
        await _for_each(list(self._unwritten), self._write)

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


def _incident(failure: _Failure, began_at: float, header: Header) -> Incident | None:
    """None for a request that the session would have refused in any case."""
    if not failure.claim.holds_for(header):
        return None
    request = failure.request
    if isinstance(request, Outline):
        try:
            request = request.digest(header.options)
        except InvalidRequest:
            return None
    return Incident(
        cause=failure.cause,
        began_at=began_at,
        known_turns=failure.known_turns,
        request=request,
        turn_id=failure.turn_id,
    )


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
