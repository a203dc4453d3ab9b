"""An event loop in a thread of its own."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self._serve, name="rollout-gateway", daemon=True)
        self.thread.start()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """On Ctrl-C it cancels the work, and raises once that has cleaned up. A second one does not wait."""
        if self.loop.is_closed():
            raise RuntimeError("The client is closed")
        if threading.current_thread() is self.thread:
            raise RuntimeError("An async runner cannot call the blocking client that runs it")
        ended: Future[None] = Future()

        async def perform() -> T:
            try:
                return await work()
            finally:
                ended.set_result(None)

        future = asyncio.run_coroutine_threadsafe(perform(), self.loop)
        try:
            return future.result()
        finally:
            if future.cancel():
                wait([ended], timeout=60)

    def stop(self, last_work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        future = asyncio.run_coroutine_threadsafe(last_work(), self.loop)
        future.add_done_callback(lambda _: self.loop.call_soon_threadsafe(self.loop.stop))
        # The garbage collector may call this from any thread.
        if threading.current_thread() is not self.thread:
            self.thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):
            self.loop.run_forever()


@asynccontextmanager
async def background_loop() -> AsyncIterator[asyncio.AbstractEventLoop]:
    thread = LoopThread()
    try:
        yield thread.loop
    finally:
        thread.loop.call_soon_threadsafe(thread.loop.stop)
        # Not for long: a runner that ignored its cancellation keeps the thread alive.
        await asyncio.to_thread(thread.thread.join, 1)
