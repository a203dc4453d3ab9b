"""Which stored replies were sent. A replica can die between the two, and its agent then asks again.

Only a receipt tells that first reply from a vote, which the agent has used.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from gateway_service.errors import Unavailable
from gateway_service.sessions.turns import Turn
from gateway_service.stores.base import Store

# How long after a turn its receipt may still be on its way from another replica.
DELAY_SECONDS = 3.0
POLL_SECONDS = 0.05
WRITE_SECONDS = 1.0


class Receipts:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unwritten: dict[str, set[str]] = defaultdict(set)

    def note(self, session_id: str, turn_id: str) -> None:
        self._unwritten[session_id].add(turn_id)

    def unwritten_sessions(self) -> list[str]:
        return list(self._unwritten)

    async def write(self, session_id: str) -> None:
        if turn_ids := list(self._unwritten.get(session_id, ())):
            await self._store.add_receipts(session_id, turn_ids)
            self._unwritten[session_id].difference_update(turn_ids)
            if not self._unwritten[session_id]:
                del self._unwritten[session_id]

    async def write_soon(self, session_id: str) -> None:
        """What a stalled store does not take now, the watch writes later."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(WRITE_SECONDS):
                await self.write(session_id)

    async def missing(self, session_id: str, turns: Sequence[Turn]) -> set[str]:
        """The ids of those turns whose replies were never sent."""
        if not turns:
            return set()
        await self.write(session_id)
        ended_at = max((turn.began_at or 0) + (turn.seconds or 0) for turn in turns)
        deadline = min(ended_at, time.time()) + DELAY_SECONDS
        missing = {turn.id for turn in turns}
        while True:
            missing -= await self._store.receipts(session_id, list(missing))
            if not missing or time.time() > deadline:
                return missing
            await asyncio.sleep(POLL_SECONDS)
