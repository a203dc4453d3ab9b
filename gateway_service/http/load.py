"""Refuses requests past what may be in flight, and tells a session's own flood from a full replica."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gateway_service.errors import Busy, Flood

SESSION_SHARE = 256
FLOOD_REQUESTS = 64
REFUSED_BODIES_AT_ONCE = 64
# What a request holds while it waits: its connections and tasks, and its text decoded, as ids and as JSON.
REQUEST_BYTES = 2**16
BYTES_A_BODY_BYTE = 4


@dataclass
class _Share:
    """What one session has in flight."""

    requests: int = 0
    weight: int = 0
    body_bytes: int = 0
    copy_bytes: int = 0
    counted_bytes: int = 0
    is_flooding: bool = False

    @property
    def memory(self) -> int:
        """The session's copy is mostly the text and the ids that its requests repeat."""
        if not self.requests:
            return 0
        return self.requests * REQUEST_BYTES + max(self.copy_bytes, BYTES_A_BODY_BYTE * self.body_bytes)


class Load:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._requests = self._bytes = 0
        self._shares: dict[str, _Share] = {}
        self.refused_bodies = asyncio.Semaphore(REFUSED_BODIES_AT_ONCE)

    @contextmanager
    def request(self, session_id: str) -> Iterator["Charge"]:
        share = self._shares.get(session_id) or _Share()
        if self._requests >= self._max_requests:
            raise self._refusal(share, f"{self._max_requests} requests", share.requests, self._requests)
        self._shares[session_id] = share
        self._requests += 1
        share.requests += 1
        share.is_flooding |= share.requests >= FLOOD_REQUESTS
        charge = Charge(self, share)
        try:
            yield charge
        finally:
            self._requests -= 1
            share.requests -= 1
            share.weight -= charge.weight
            share.body_bytes -= charge.body_bytes
            self._recount(share)
            if not share.requests:
                del self._shares[session_id]

    def is_flooding(self, session_id: str) -> bool:
        """It stays so until the last of its requests has ended."""
        return session_id in self._shares and self._shares[session_id].is_flooding

    def make_room(self, share: _Share) -> None:
        """For what a share has grown by. A request that is alone always has room."""
        more = share.memory - share.counted_bytes
        if more > 0 and self._bytes + more > self._max_bytes and self._requests > 1:
            limit = f"{self._max_bytes} bytes (--max-in-flight-bytes)"
            raise self._refusal(share, limit, share.requests - 1, self._requests - 1)
        self._recount(share)

    def _recount(self, share: _Share) -> None:
        self._bytes += share.memory - share.counted_bytes
        share.counted_bytes = share.memory

    def _refusal(self, share: _Share, limit: str, own: int, total: int) -> Busy:
        """A flood if the session has all the requests, or a great many, or twice the others' each.

        Their size does not count: a long context is no fault of the agent's.
        """
        full, others = f"This replica has its limit of {limit} in flight", len(self._shares) - 1
        if own == total or share.is_flooding or (own > 1 and own * others >= 2 * (total - own)):
            return Flood(f"{full}, and this session has more than its share. Try again.")
        return Busy(f"{full}. Try again.")


@dataclass
class Charge:
    """One request's part of its session's share. Each method may refuse the request."""

    load: Load
    share: _Share
    body_bytes: int = 0
    weight: int = 0

    def expect(self, body_bytes: int) -> None:
        if (more := body_bytes - self.body_bytes) > 0:
            self.body_bytes += more
            self.share.body_bytes += more
        self.load.make_room(self.share)

    def hold_copy(self, size: int) -> None:
        self.share.copy_bytes = size
        self.load.make_room(self.share)

    def read(self, body_bytes: int) -> None:
        """With the body's size so far. Within its session, a request counts once more for each MiB."""
        if (more := 1 + body_bytes // 2**20 - self.weight) > 0:
            if self.share.weight - self.weight >= SESSION_SHARE:
                raise Flood("This session has too many requests in flight, or too large ones. Try again.")
            self.weight += more
            self.share.weight += more
        self.expect(body_bytes)
