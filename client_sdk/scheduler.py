"""Runs many episodes at once, drawing work only as there is room for it."""

import asyncio
import resource
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from client_sdk.calling import uninterrupted
from client_sdk.episode import Episode
from client_sdk.rollout import Job, Rollout

T = TypeVar("T")
Source = Iterable[T] | AsyncIterable[T]

FILES_AN_EPISODE = 8


class Scheduler:
    """Knows all tasks that it started, so that closing the client ends those of a forgotten stream too."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    async def episodes(
        self, rollout: Rollout, jobs: Source[Job], concurrency: int
    ) -> AsyncGenerator[Episode]:
        """As they finish. An episode holds its slot until it is taken, so a slow reader pauses the source."""
        _allow_open_files(1024 + FILES_AN_EPISODE * concurrency)
        slots = asyncio.Semaphore(concurrency)
        ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
        untaken: set[asyncio.Task[Any]] = set()

        def watch(task: asyncio.Task[Any]) -> asyncio.Task[Any]:
            for tasks in (untaken, self._tasks):
                tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(ended.put_nowait)
            return task

        async def feed() -> None:
            await slots.acquire()
            async for job in each(jobs):
                watch(asyncio.create_task(rollout.run(job)))
                await slots.acquire()

        feeder = watch(asyncio.create_task(feed()))
        try:
            while untaken:
                untaken.remove(task := await ended.get())
                episode = task.result()
                if task is not feeder:
                    yield episode
                    slots.release()
        finally:
            await _cancel(untaken)

    async def close(self) -> None:
        await _cancel(self._tasks)


async def each(source: Source[T]) -> AsyncIterator[T]:
    if isinstance(source, AsyncIterable):
        async for item in source:
            yield item
    else:
        for item in source:
            yield item


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    async def wait(cancelled: list[asyncio.Task[Any]]) -> None:
        await asyncio.gather(*cancelled, return_exceptions=True)

    for task in tasks:
        task.cancel()
    await uninterrupted(wait(list(tasks)))


def _allow_open_files(wanted: int) -> None:
    """The usual soft limit, 1,024, is less than 1,024 agents need."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # macOS reports no hard limit, and has one. Past it, episodes fail with "Too many open files".
        with suppress(ValueError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
