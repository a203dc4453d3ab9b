"""The client for code that has no event loop, or cannot await in the one it has."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from client_sdk.client import GatewayClient
from client_sdk.episode import Group
from client_sdk.records import Session
from client_sdk.runners.base import Runners, Sample
from client_sdk.running.buffer import SyncBuffer
from client_sdk.running.control import PATIENCE_SECONDS
from client_sdk.running.loop import LoopThread
from client_sdk.running.options import SessionKeywords
from client_sdk.running.scheduler import Source

T = TypeVar("T")
P = ParamSpec("P")


class _ThreadedClient(GatewayClient):
    def _loop_for_buffer(self) -> AbstractAsyncContextManager[asyncio.AbstractEventLoop]:
        """Its own, which no caller blocks."""
        return nullcontext(asyncio.get_running_loop())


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
        self, url: str | None = None, admin_key: str | None = None, *, patience: float = PATIENCE_SECONDS
    ) -> None:
        self._client = _ThreadedClient(url, admin_key, patience=patience)
        # One loop for the client's life, so that a runner may keep its own async client between batches.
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

    @contextmanager
    def buffer(self, samples: Source[Sample], runner: Runners, **options: Any) -> Iterator[SyncBuffer]:
        """Takes the options of `GatewayClient.buffer`."""
        opened = self._client.buffer(samples, runner, **options)
        stack = AsyncExitStack()
        try:
            yield SyncBuffer(self._thread.run(lambda: stack.enter_async_context(opened))._stock)
        finally:
            if self._finalizer.alive:
                self._thread.run(stack.aclose)
