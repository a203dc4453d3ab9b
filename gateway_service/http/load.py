"""Refuses requests past what may be in flight, and tells a session's own flood from a full replica."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gateway_service.errors import Busy, Flood

SESSION_SHARE = 256
FLOOD_REQUESTS = 64
# A request's connections and tasks.
REQUEST_BYTES = 2**16
# A body as it arrives, joined and decoded, and the engine's request that is made of it.
BYTES_A_BODY_BYTE = 4


@dataclass
class _Share:
    """What one session has in flight."""

    requests: int = 0
    weight: int = 0
    body_bytes: int = 0
    copy_bytes: int = 0
    prompt_bytes: int = 0
    counted_bytes: int = 0
    is_flooding: bool = False

    @property
    def memory(self) -> int:
        """The bodies stand for the copy and for what the prompts add to it, unless those prove larger."""
        if not self.requests:
            return 0
        held = max(BYTES_A_BODY_BYTE * self.body_bytes, self.copy_bytes + self.prompt_bytes)
        return self.requests * REQUEST_BYTES + held


class Load:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self._max_requests, self._max_bytes = max_requests, max_bytes
        self._requests = self._bytes = 0
        self._shares: dict[str, _Share] = {}

    @contextmanager
    def request(self, session_id: str) -> Iterator["Charge"]:
        share = self._shares.get(session_id) or _Share()
        if self._requests >= self._max_requests:
            is_flood = self._crowds_others(share, share.requests, self._requests)
            raise _refusal(f"{self._max_requests} requests (--max-requests)", is_flood=is_flood)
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
            share.prompt_bytes -= charge.prompt_bytes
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
            # Neither a long context nor a few small requests beside others' long ones is the agent's fault.
            is_above_mean = share.counted_bytes * len(self._shares) >= self._bytes
            is_flood = is_above_mean and self._crowds_others(share, share.requests - 1, self._requests - 1)
            raise _refusal(f"{self._max_bytes} bytes (--max-in-flight-bytes)", is_flood=is_flood)
        self._recount(share)

    def _recount(self, share: _Share) -> None:
        self._bytes += share.memory - share.counted_bytes
        share.counted_bytes = share.memory

    def _crowds_others(self, share: _Share, own: int, total: int) -> bool:
        """Whether it has all the requests, or a great many, or twice as many as the others have each."""
        others = len(self._shares) - 1
        return own == total or share.is_flooding or (own > 1 and own * others >= 2 * (total - own))


def _refusal(limit: str, *, is_flood: bool) -> Busy:
    full = f"What this replica has in flight is at its limit of {limit}"
    if is_flood:
        return Flood(f"{full}, and this session has more than its share. Try again.")
    return Busy(f"{full}. Try again.")


@dataclass
class Charge:
    """One request's part of its session's share. Each method may refuse the request."""

    load: Load
    share: _Share
    body_bytes: int = 0
    prompt_bytes: int = 0
    weight: int = 0

    def expect(self, body_bytes: int) -> None:
        if (more := body_bytes - self.body_bytes) > 0:
            self.body_bytes += more
            self.share.body_bytes += more
        self.load.make_room(self.share)

    def hold_copy(self, size: int) -> None:
        self.share.copy_bytes = size
        self.load.make_room(self.share)

    def hold_prompt(self, size: int) -> None:
        self.prompt_bytes += size
        self.share.prompt_bytes += size
        self.load.make_room(self.share)

    def read(self, body_bytes: int) -> None:
        """With the body's size so far. Within its session, a request counts once more for each MiB."""
        if (more := 1 + body_bytes // 2**20 - self.weight) > 0:
            if self.share.weight - self.weight >= SESSION_SHARE:
                raise Flood("This session has too many requests in flight, or too large ones. Try again.")
            self.weight += more
            self.share.weight += more
        self.expect(body_bytes)
