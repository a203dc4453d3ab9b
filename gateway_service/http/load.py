"""Refuses requests past what may be in flight, and tells a session's own flood from a full replica."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gateway_service.errors import Busy, Flood

SESSION_SHARE = 256
FLOOD_REQUESTS = 64
REFUSED_BODIES_AT_ONCE = 64


class Load:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._total = 0
        self._requests: Counter[str] = Counter()
        self._weights: Counter[str] = Counter()
        self._flooding: set[str] = set()
        self.refused_bodies = asyncio.Semaphore(REFUSED_BODIES_AT_ONCE)

    @contextmanager
    def request(self, session_id: str) -> Iterator[None]:
        if self._total >= self._max_requests:
            full = f"This replica has its limit of {self._max_requests} requests in flight"
            if self._crowds_others(session_id):
                raise Flood(f"{full}, and this session has more than its share. Try again.")
            raise Busy(f"{full}. Try again.")
        self._total += 1
        self._requests[session_id] += 1
        if self._requests[session_id] >= FLOOD_REQUESTS:
            self._flooding.add(session_id)
        try:
            yield
        finally:
            self._total -= 1
            _take_off(self._requests, session_id, 1)
            if session_id not in self._requests:
                self._flooding.discard(session_id)

    @contextmanager
    def share(self, session_id: str) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with the body's size so far. A request counts once more for each MiB."""
        weights, own = self._weights, 0

        def charge(body_bytes: int) -> None:
            nonlocal own
            if (more := 1 + body_bytes // 2**20 - own) <= 0:
                return
            if weights[session_id] - own >= SESSION_SHARE:
                raise Flood("This session has too many requests in flight, or too large ones. Try again.")
            weights[session_id] += more
            own += more

        try:
            yield charge
        finally:
            _take_off(weights, session_id, own)

    def is_flooding(self, session_id: str) -> bool:
        """It stays so until the last of its requests has ended."""
        return session_id in self._flooding

    def _crowds_others(self, session_id: str) -> bool:
        """Whether it has all the requests, or a great many, or twice as many as the others have each."""
        own, others = self._requests[session_id], len(self._requests) - 1
        if own == self._total or self.is_flooding(session_id):
            return True
        return own > 1 and own * others >= 2 * (self._total - own)


def _take_off(counts: Counter[str], key: str, amount: int) -> None:
    counts[key] -= amount
    if not counts[key]:
        del counts[key]
