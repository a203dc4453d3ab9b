"""Sessions in one process, for a gateway with no Redis."""

import asyncio
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hmac import compare_digest
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from client_sdk.records import Status
from gateway_service.errors import SessionClosed, TooManyTurns, UnknownSession, WrongKey
from gateway_service.stores.base import KEPT_PUSHES, MAX_BETWEEN, MAX_PAGE_ENTRIES, Counts, Entry, Tail


@dataclass
class _Record:
    secret: str
    header: bytes
    ttl_seconds: int
    status: Status = "active"
    log: list[Entry] = field(default_factory=list)
    positions: dict[str, int] = field(default_factory=dict)
    limited: int = 0
    blobs: dict[str, bytes] = field(default_factory=dict)
    incidents: dict[str, bytes] = field(default_factory=dict)
    receipts: set[str] = field(default_factory=set)
    expiry: asyncio.TimerHandle | None = None

    def log_head(self, position: int) -> bytes:
        return f"{self.secret}:{position}".encode()

    def entries_from(self, start: int, page_bytes: int | None) -> list[bytes]:
        if not page_bytes:
            return [entry.data for entry in self.log[start:]]
        entries = [entry.data for entry in self.log[start : start + MAX_PAGE_ENTRIES]]
        return entries[: bisect_left(list(accumulate(map(len, entries))), page_bytes) + 1]

    def position(self, log_head: bytes) -> int | None:
        secret, _, position = log_head.decode().rpartition(":")
        return int(position) if secret == self.secret else None


class _Listing(NamedTuple):
    name: str
    text: bytes
    expiry: asyncio.TimerHandle


class MemoryStore:
    def __init__(self) -> None:
        self._sessions: dict[str, _Record] = {}
        self._listings: dict[str, _Listing] = {}
        self._workers: set[str] = set()
        self._pushes: dict[str, float] = {}

    async def create(self, session_id: str, secret: str, header: bytes, ttl_seconds: int) -> bool:
        if session_id in self._sessions:
            return False
        self._sessions[session_id] = _Record(secret, header, ttl_seconds)
        self._touch(session_id)
        return True

    async def read(
        self,
        session_id: str,
        log_head: bytes,
        keys: Sequence[str] | None = None,
        page_bytes: int | None = None,
    ) -> Tail:
        status, record = await self.status(session_id, keys), self._find(session_id)
        start = record.position(log_head)
        header = record.header if start is None else None
        entries = record.entries_from(start or 0, page_bytes)
        end = (start or 0) + len(entries)
        return Tail(
            status, record.log_head(end), header, entries, bool(record.incidents), end < len(record.log)
        )

    async def status(self, session_id: str, keys: Sequence[str] | None = None) -> Status:
        secret = self._find(session_id).secret.encode()
        if keys is not None and not any(compare_digest(key.encode(), secret) for key in keys):
            raise WrongKey
        return self._touch(session_id).status

    async def append(
        self, session_id: str, secret: str, log_head: bytes, entry: Entry
    ) -> tuple[bytes, Sequence[bytes] | None]:
        if self._find(session_id).secret != secret:
            raise UnknownSession
        record = self._touch(session_id)
        if entry.id not in record.positions:
            if record.status != "active":
                raise SessionClosed(record.status)
            if entry.limit:
                if record.limited >= entry.limit:
                    raise TooManyTurns(entry.limit)
                record.limited += 1
            record.blobs.update(entry.blobs)
            record.log.append(replace(entry, blobs={}))
            record.positions[entry.id] = len(record.log)
        start, end = record.position(log_head) or 0, record.positions[entry.id]
        if end - 1 - start > MAX_BETWEEN:
            return record.log_head(end), None
        return record.log_head(end), [other.data for other in record.log[start : end - 1]]

    async def blobs(self, session_id: str, digests: Sequence[str]) -> dict[str, bytes]:
        stored = self._find(session_id).blobs
        if not stored.keys() >= set(digests):
            raise UnknownSession
        return {digest: stored[digest] for digest in digests}

    async def close(self, session_id: str, status: Status) -> Status:
        record = self._touch(session_id)
        if (before := record.status) == "active":
            record.status = status
        return before

    async def delete(self, session_id: str) -> None:
        if (record := self._sessions.pop(session_id, None)) and record.expiry:
            record.expiry.cancel()

    async def counts(self, session_id: str) -> Counts:
        record = self._find(session_id)
        log = record.log
        return Counts(
            status=record.status,
            header=record.header,
            turns=len(log),
            context_tokens=sum(entry.context_tokens for entry in log),
            sampled_tokens=sum(entry.sampled_tokens for entry in log),
            forks=len(log) - len({entry.parent_id for entry in log}),
            incidents=len(record.incidents),
        )

    async def set_incidents(
        self, session_id: str, secret: str, incidents: Mapping[str, bytes], limit: int
    ) -> None:
        if (record := self._find(session_id)).secret != secret:
            return
        for key, incident in incidents.items():
            if not incident:
                record.incidents.pop(key, None)
            elif key in record.incidents or len(record.incidents) < limit:
                record.incidents[key] = incident

    async def incidents(self, session_id: str) -> Sequence[bytes]:
        return list(self._find(session_id).incidents.values())

    async def add_receipts(self, session_id: str, turn_ids: Sequence[str]) -> None:
        if record := self._sessions.get(session_id):
            record.receipts.update(turn_id for turn_id in turn_ids if turn_id in record.positions)

    async def receipts(self, session_id: str, turn_ids: Sequence[str]) -> set[str]:
        return self._find(session_id).receipts.intersection(turn_ids)

    async def identity(self) -> str:
        return "memory"

    async def session_ids(self) -> set[str]:
        return set(self._sessions)

    async def save_listing(self, name: str, text: bytes, ttl_seconds: int) -> None:
        await self.delete_listing(name)
        expiry = asyncio.get_running_loop().call_later(ttl_seconds, self._listings.pop, name[0])
        self._listings[name[0]] = _Listing(name, text, expiry)

    async def read_listing(self, name: str, offset: int, size: int, ttl_seconds: int) -> bytes:
        if (listing := self._listings.get(name[0])) is None or listing.name != name:
            return b""
        await self.save_listing(name, listing.text, ttl_seconds)
        return listing.text[offset : offset + size]

    async def delete_listing(self, name: str) -> None:
        if listing := self._listings.pop(name[0], None):
            listing.expiry.cancel()

    async def workers(self) -> set[str]:
        return set(self._workers)

    async def add_worker(self, url: str) -> None:
        self._workers.add(url)

    async def remove_worker(self, url: str) -> None:
        self._workers.discard(url)

    async def share_pushes(self, pushes: Mapping[str, float]) -> dict[str, float]:
        by_time = sorted([*self._pushes.items(), *pushes.items()], key=lambda push: push[1])
        self._pushes = dict(by_time[-KEPT_PUSHES:])
        return dict(self._pushes)

    async def ping(self) -> None:
        pass

    def _find(self, session_id: str) -> _Record:
        if (record := self._sessions.get(session_id)) is None:
            raise UnknownSession
        return record

    def _touch(self, session_id: str) -> _Record:
        record = self._find(session_id)
        if record.expiry:
            record.expiry.cancel()
        record.expiry = asyncio.get_running_loop().call_later(
            record.ttl_seconds, self._sessions.pop, session_id
        )
        return record
