"""The pauses between attempts."""

import asyncio
import math
import random
import time

# In multiples of the client's patience, which is also the longest pause.
FIRST_PAUSE = 1 / 60
FORGET_AFTER = 3
GIVE_UP_AFTER = 10


class Backoff:
    """Slows the episodes of a call down while they are being lost, so that an outage does not use them up.

    An outage is a run of lost attempts, with no other attempt and no long quiet between them.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._first_loss = self._last_loss = -math.inf

    @property
    def hopeless(self) -> bool:
        """Whether the outage has lasted so long that the call should end rather than wait."""
        return self._in_outage() and self._last_loss - self._first_loss > GIVE_UP_AFTER * self._patience

    def record(self, *, lost: bool) -> None:
        if not self._in_outage():
            self._first_loss = time.monotonic()
        self._last_loss = time.monotonic() if lost else -math.inf

    async def wait_before(self, attempt: int) -> None:
        """Twice as long for each retry, and at least as long as the outage has lasted."""
        if self.hopeless:
            return
        first_pause = FIRST_PAUSE * self._patience
        pause = 0.0
        if attempt > 1:
            pause = first_pause * 2 ** min(attempt - 2, 10)
        if self._in_outage():
            pause = max(pause, first_pause, self._last_loss - self._first_loss)
        await asyncio.sleep(min(pause, self._patience) * random.uniform(0.5, 1))

    def _in_outage(self) -> bool:
        return time.monotonic() - self._last_loss < FORGET_AFTER * self._patience
