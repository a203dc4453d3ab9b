"""The client for code that has no event loop, or cannot await in the one it has."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, contextmanager
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from client_sdk.client import DEFAULT_URL, GatewayClient
from client_sdk.episode import Group
from client_sdk.records import Session
from client_sdk.runners.base import Runners, Sample
from client_sdk.running.control import PATIENCE_SECONDS
from client_sdk.running.options import SessionKeywords

T = TypeVar("T")
P = ParamSpec("P")


class LoopThread:
    """One loop for the client's life, so that a runner may keep its own async client between batches."""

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


def _blocking(
    method: Callable[Concatenate[GatewayClient, P], Awaitable[T]],
) -> Callable[Concatenate["SyncGatewayClient", P], T]:
    @wraps(method)
    def blocking(self: "SyncGatewayClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.run(lambda: method(self._client, *args, **kwargs))

    return blocking


class SyncGatewayClient:
    """`GatewayClient` without `await`. Any thread may call it. It closes itself at exit."""

    def __init__(
        self, url: str = DEFAULT_URL, admin_key: str | None = None, *, patience: float = PATIENCE_SECONDS
    ) -> None:
        self._client = GatewayClient(url, admin_key, patience=patience)
        self._thread = LoopThread()
        self._finalizer = weakref.finalize(self, self._thread.stop, self._client.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    run_episode = _blocking(GatewayClient.run_episode)
    run_batch = _blocking(GatewayClient.run_batch)
    finalize = _blocking(GatewayClient.finalize)
    abort = _blocking(GatewayClient.abort)
    list_sessions = _blocking(GatewayClient.list_sessions)
    vocabulary = _blocking(GatewayClient.vocabulary)
    list_engines = _blocking(GatewayClient.list_engines)
    add_engine = _blocking(GatewayClient.add_engine)
    remove_engine = _blocking(GatewayClient.remove_engine)

    @contextmanager
    def session(self, **options: Unpack[SessionKeywords]) -> Iterator[Session]:
        stack = AsyncExitStack()
        try:
            yield self._thread.run(lambda: stack.enter_async_context(self._client.session(**options)))
        finally:
            self._thread.run(stack.aclose)

    def stream_groups(self, samples: Iterable[Sample], runner: Runners, **options: Any) -> Generator[Group]:
        """Takes the options of `GatewayClient.stream_groups`. Episodes go on while the caller trains."""
        groups = self._client.stream_groups(samples, runner, **options)
        try:
            while (group := self._thread.run(lambda: anext(groups, None))) is not None:
                yield group
        finally:
            if self._finalizer.alive:
                self._thread.run(groups.aclose)
