"""Writes failed requests into their sessions: at once if it can, and otherwise when the store is back."""

import asyncio
from contextlib import suppress

import structlog
from msgspec import Struct
from msgspec.structs import replace

from client_sdk.records import INFRASTRUCTURE_CAUSES
from gateway_service.errors import Conflict, InvalidRequest, Unavailable, UnknownSession
from gateway_service.runtime.attempts import Attempt, Claim, Outline
from gateway_service.runtime.traces import Trace
from gateway_service.sessions.incidents import UNHEARD, Incident, encode_incident
from gateway_service.sessions.turns import Header, Turn, decode_header
from gateway_service.stores.base import Store

log = structlog.get_logger()

WRITE_SECONDS = 1.0
MAX_INCIDENTS = 4096
MAX_UNWRITTEN_BYTES = 64 * 2**20
ENTRY_BYTES = 1024


class _Change(Struct, frozen=True):
    claim: Claim
    incident: Incident | None
    """None withdraws the one that has the key."""
    key: str = ""
    """By default, the incident's own."""
    outline: Outline | None = None

    @property
    def slot(self) -> object:
        """A later change takes the place of an unwritten one with the same, as when an agent retries."""
        return self.claim, self.key or (self.incident and self.incident.key, self.outline)

    @property
    def size(self) -> int:
        texts = (self.claim.session_id, *(self.claim.keys or ()), self.outline or "")
        return ENTRY_BYTES + sum(map(len, texts))

    def stored(self, header: Header) -> tuple[str, bytes] | None:
        """None for a request that the session would have refused in any case."""
        if not self.claim.holds_for(header):
            return None
        if (incident := self.incident) is None:
            return self.key, b""
        if self.outline:
            try:
                incident = replace(incident, request=self.outline.digest(header.options))
            except InvalidRequest:
                return None
        return self.key or incident.key, encode_incident(incident)


class IncidentLog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unwritten: dict[str, dict[object, _Change]] = {}
        self._unwritten_bytes = 0

    def record(self, attempt: Attempt, cause: str, key: str = "") -> None:
        """One with a `key` can be withdrawn."""
        incident = Incident(
            cause=cause,
            began_at=attempt.began_at,
            known_turns=attempt.known_turns,
            request=attempt.request,
            agent=attempt.agent,
            turn_id=attempt.turn_id if cause == UNHEARD else "",
            knows_revisions=True,
        )
        self._keep(_Change(attempt.claim, incident, key, attempt.outline))

    def withdraw(self, claim: Claim, key: str) -> None:
        self._keep(_Change(claim, None, key))

    def record_lost(self, session_id: str, turn: Turn | Trace) -> None:
        incident = Incident(cause="store", began_at=turn.began_at or 0.0, request=turn.request)
        self._keep(_Change(Claim(session_id), incident))

    def has_unwritten(self, session_id: str) -> bool:
        return session_id in self._unwritten

    def unwritten_sessions(self) -> list[str]:
        return list(self._unwritten)

    async def write_soon(self, session_id: str) -> None:
        """So that an agent hears of a failure only when every replica can know of it."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(WRITE_SECONDS):
                await self.write(session_id)

    async def write(self, session_id: str) -> None:
        if not (changes := list(self._unwritten.get(session_id, {}).values())):
            return
        # A session that is gone needs no record, and one of a later format has a key that cannot be checked.
        with suppress(UnknownSession, Conflict):
            header = decode_header((await self._store.counts(session_id)).header)
            by_limit: dict[int, dict[str, bytes]] = {}
            for change in changes:
                if stored := change.stored(header):
                    by_limit.setdefault(_limit_for(change), {}).update([stored])
            for limit, incidents in by_limit.items():
                await self._store.set_incidents(session_id, header.api_key, incidents, limit)
        for change in changes:
            self._forget(change)

    def _keep(self, change: _Change) -> None:
        if change.outline and self._unwritten_bytes + change.size > MAX_UNWRITTEN_BYTES / 2:
            change = replace(change, outline=None)
        session_id = change.claim.session_id
        if earlier := self._unwritten.get(session_id, {}).get(change.slot):
            self._forget(earlier)
        if self._unwritten_bytes + change.size > MAX_UNWRITTEN_BYTES:
            log.error("incident_dropped", session_id=session_id[:128])
            return
        self._unwritten.setdefault(session_id, {})[change.slot] = change
        self._unwritten_bytes += change.size

    def _forget(self, change: _Change) -> None:
        unwritten = self._unwritten.get(change.claim.session_id, {})
        if unwritten.get(change.slot) is change:
            del unwritten[change.slot]
            self._unwritten_bytes -= change.size
            if not unwritten:
                del self._unwritten[change.claim.session_id]


def _limit_for(change: _Change) -> int:
    """An agent's own failures leave room for those of the infrastructure."""
    if change.incident and change.incident.cause in INFRASTRUCTURE_CAUSES:
        return MAX_INCIDENTS
    return MAX_INCIDENTS // 2
