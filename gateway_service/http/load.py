"""Refuses agents' requests past what one process, or one session in it, may have in flight."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gateway_service.errors import Busy

SESSION_SHARE = 256


class Load:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._requests = 0
        self._sessions: Counter[str] = Counter()

    @contextmanager
    def request(self) -> Iterator[None]:
        if self._requests >= self._max_requests:
            raise Busy(f"This replica has its limit of {self._max_requests} requests in flight. Try again.")
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    @contextmanager
    def share(self, session_id: str, body_bytes: int) -> Iterator[None]:
        """A request counts once more for each MiB of its body."""
        if self._sessions[session_id] >= SESSION_SHARE:
            raise Busy("This session has too many requests in flight, or too large ones. Try again.")
        weight = 1 + body_bytes // 2**20
        self._sessions[session_id] += weight
        try:
            yield
        finally:
            self._sessions[session_id] -= weight
            if not self._sessions[session_id]:
                del self._sessions[session_id]
