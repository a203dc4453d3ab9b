"""Where turns wait while no worker can serve them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from gateway_service.errors import Unavailable

POLL_SECONDS = 0.25


class WaitingRoom:
    def __init__(self, seconds: float = 0, places: int = 0) -> None:
        self.seconds, self._places = seconds, places
        self._taken = 0
        self.on_change: Callable[[int], None] = lambda taken: None

    @contextmanager
    def place(self) -> Iterator[None]:
        if self._taken >= self._places:
            raise Unavailable(
                f"No engine can serve now, and the queue of {self._places} is full (--max-waiting-turns)."
            )
        self._taken += 1
        try:
            self.on_change(self._taken)
            yield
        finally:
            self._taken -= 1
            self.on_change(self._taken)


class Wait:
    """One request's. However often it has to wait, it has the room's seconds in all."""

    def __init__(self, room: WaitingRoom) -> None:
        self._room, self._seconds_left = room, room.seconds
        self.is_on = self.has_begun = False

    @property
    def has_time(self) -> bool:
        return self._seconds_left > 0

    async def until(self, has_worker: Callable[[], bool]) -> None:
        """`has_worker` goes by the pool's probes, so a crowd that waits sends nothing to the workers."""
        deadline = monotonic() + self._seconds_left
        with self._room.place():
            self.is_on = self.has_begun = True
            try:
                await asyncio.sleep(POLL_SECONDS)
                while monotonic() < deadline and not has_worker():
                    await asyncio.sleep(POLL_SECONDS)
            finally:
                self.is_on, self._seconds_left = False, deadline - monotonic()
