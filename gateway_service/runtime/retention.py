"""Which sessions a replica keeps, when not all of them fit."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

OVERDUE_PAUSES = 2


@dataclass(slots=True)
class _Pace:
    """Counted in the replica's requests, so a pause of all sessions, as for new weights, is none."""

    last_request: int
    longest_pause: int = 0
    """0 until its second request."""
    expires_at: float = 0.0


class _Kept(NamedTuple):
    copy: object
    size: int


class Retention:
    """Keeps copies alive, up to a number of bytes.

    Agents take turns, so the copy that was used longest ago is often the next one needed. It gives way only
    if it is overdue, and otherwise the copy that asks for room goes without.
    Idle ones go too, since only one replica hears of a session's end.
    """

    def __init__(self, max_bytes: int, idle_seconds: float) -> None:
        self._max_bytes, self._idle_seconds = max_bytes, idle_seconds
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._paces: OrderedDict[str, _Pace] = OrderedDict()
        """Also of sessions that are not kept."""
        self._requests = 0
        self._next_sweep: asyncio.TimerHandle | None = None
        self.bytes = 0

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._kept

    def note_request(self, session_id: str) -> None:
        self._requests += 1
        pace = self._renew(session_id)
        pace.longest_pause = max(pace.longest_pause, self._requests - pace.last_request)
        pace.last_request = self._requests
        if session_id in self._kept:
            self._kept.move_to_end(session_id)

    def offer(self, session_id: str, copy: object, size: int) -> None:
        """A copy that is new, or has another size than before."""
        pace = self._renew(session_id)
        if size > self._max_bytes:
            self._drop(session_id)
            return
        before = self._kept.get(session_id)
        self._kept[session_id] = _Kept(copy, size)
        self.bytes += size - (before.size if before else 0)
        while self.bytes > self._max_bytes:
            oldest = next(iter(self._kept))
            self._drop(oldest if self._is_overdue(self._paces[oldest], pace) else session_id)

    def forget(self, session_id: str) -> None:
        self._drop(session_id)
        self._paces.pop(session_id, None)

    def _is_overdue(self, oldest: _Pace, rival: _Pace) -> bool:
        """By its own pace or its rival's. So a new session, which has made no pause yet, always gets room."""
        pause = min(oldest.longest_pause or rival.longest_pause, rival.longest_pause)
        return self._requests - oldest.last_request >= OVERDUE_PAUSES * pause

    def _drop(self, session_id: str) -> None:
        if kept := self._kept.pop(session_id, None):
            self.bytes -= kept.size

    def _renew(self, session_id: str) -> _Pace:
        pace = self._paces.setdefault(session_id, _Pace(self._requests))
        self._paces.move_to_end(session_id)
        pace.expires_at = time.monotonic() + self._idle_seconds
        if self._next_sweep is None:
            self._sweep()
        return pace

    def _sweep(self) -> None:
        now, self._next_sweep = time.monotonic(), None
        for session_id in list(takewhile(lambda name: self._paces[name].expires_at <= now, self._paces)):
            self.forget(session_id)
        if self._paces:
            self._next_sweep = asyncio.get_running_loop().call_later(self._idle_seconds / 10, self._sweep)
