"""Bounds the memory that a replica's answers with rows take together."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

SMALL_BYTES = 8 * 2**20
SMALL_LANE_BYTES = 64 * 2**20
LARGE_LANE_BYTES = 128 * 2**20


class Room:
    """Small jobs have a lane of their own, so they never wait for large ones. Each lane keeps its order."""

    def __init__(self) -> None:
        self._small, self._large = _Lane(SMALL_LANE_BYTES), _Lane(LARGE_LANE_BYTES)

    @property
    def is_awaited(self) -> bool:
        return bool(self._small.waiting or self._large.waiting)

    @asynccontextmanager
    async def taken(self, size: int) -> AsyncIterator[Callable[[int], bool]]:
        """No job counts for more than half of its lane, so that a slow one never stops all others.

        Gives a function that corrects the size, and says whether that could be done without waiting.
        """
        lane = self._small if size <= SMALL_BYTES else self._large
        most = lane.capacity // 2
        held = min(size, most)

        def resize(size: int) -> bool:
            nonlocal held
            more = min(size, most) - held
            if more > lane.free or (lane is self._small and size > SMALL_BYTES):
                return False
            held += more
            lane.give_back(-more)
            return True

        await lane.take(held)
        try:
            yield resize
        finally:
            lane.give_back(held)


class _Lane:
    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self.waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, size: int) -> None:
        admitted = asyncio.get_running_loop().create_future()
        self.waiting.append((size, admitted))
        self._admit()
        try:
            await admitted
        except asyncio.CancelledError:
            self.give_back(0 if admitted.cancelled() else size)
            raise

    def give_back(self, size: int) -> None:
        self.free += size
        self._admit()

    def _admit(self) -> None:
        while self.waiting:
            size, admitted = self.waiting[0]
            if not admitted.cancelled():
                if size > self.free:
                    return
                self.free -= size
                admitted.set_result(None)
            self.waiting.popleft()
