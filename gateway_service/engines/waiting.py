"""Where turns wait while no worker can serve them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import uniform
from time import monotonic

from gateway_service.errors import Unavailable

POLL_SECONDS = 0.25
MOST_PAUSE_GROWTH = 16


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
    """One turn's. However often it has to wait, its time is up the room's seconds after the first."""

    def __init__(self, room: WaitingRoom) -> None:
        self._room = room
        self._deadline: float | None = None
        self._pause = POLL_SECONDS

    @property
    def has_begun(self) -> bool:
        return self._deadline is not None

    @property
    def has_time(self) -> bool:
        return self._room.seconds > 0 if self._deadline is None else monotonic() < self._deadline

    async def until(self, has_worker: Callable[[], bool]) -> None:
        """The pauses grow and vary, so a crowd costs little and does not come back all at once."""
        with self._room.place():
            self._deadline = self._deadline or monotonic() + self._room.seconds
            while True:
                await asyncio.sleep(min(self._pause * uniform(0.5, 1), self._deadline - monotonic()))
                self._pause = min(2 * self._pause, MOST_PAUSE_GROWTH * POLL_SECONDS)
                if not self.has_time or has_worker():
                    return
