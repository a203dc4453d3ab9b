"""Routes that answered 500, where a profile rests on their doing so."""

from collections.abc import Mapping
from time import monotonic

from gateway_service.engines.link import Link

BROKEN = 500
LONGEST_REST_SECONDS = 600


class BrokenRoutes:
    def __init__(self, bodies: Mapping[str, bytes | None]) -> None:
        """By path, what to send."""
        self._bodies = bodies
        self._found_at = self._due_at = monotonic()

    async def has_one_mended(self, link: Link) -> bool:
        """Asks ever more rarely, since each failure leaves a traceback in the engine's log."""
        if (now := monotonic()) < self._due_at:
            return False
        self._due_at = now + min(now - self._found_at, LONGEST_REST_SECONDS)
        for path, body in self._bodies.items():
            status, _ = await link.call_apart(path, body)
            if status == 200:
                return True
        return False
