"""Lets threads and event loops wait for the same change."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

# A group becomes overdue with no event to say so.
LOOK_AGAIN_SECONDS = 0.25


class Wakeups:
    """A wait ends at once if there was an announcement since the last one, so none is missed."""

    def __init__(self) -> None:
        self._listeners: set[Callable[[], None]] = set()

    def announce(self) -> None:
        for wake in self._listeners.copy():
            wake()

    @contextmanager
    def for_thread(self) -> Iterator[Callable[[], None]]:
        changed = threading.Event()

        def wait() -> None:
            changed.wait(LOOK_AGAIN_SECONDS)
            changed.clear()

        with self._listening(changed.set):
            yield wait

    @contextmanager
    def for_loop(self) -> Iterator[Callable[[], Awaitable[None]]]:
        changed = asyncio.Event()
        loop = asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop was closed under its waiter.
                loop.call_soon_threadsafe(changed.set)

        async def wait() -> None:
            timer = loop.call_later(LOOK_AGAIN_SECONDS, changed.set)
            await changed.wait()
            timer.cancel()
            changed.clear()

        with self._listening(wake):
            yield wait

    @contextmanager
    def _listening(self, wake: Callable[[], None]) -> Iterator[None]:
        self._listeners.add(wake)
        try:
            yield
        finally:
            self._listeners.remove(wake)
