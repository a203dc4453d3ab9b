"""From samples to groups: runs many episodes at once, drawing work only as there is room for it."""

import asyncio
import logging
import resource
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from contextlib import aclosing, suppress
from itertools import count
from typing import Any, TypeVar
from uuid import uuid4

from client_sdk.batch import Batch
from client_sdk.calling import uninterrupted
from client_sdk.episode import Advantage, Episode, Group, failed_unscored
from client_sdk.errors import BatchFailed
from client_sdk.formats.values import counted, printable
from client_sdk.runners.base import Sample, require_sample
from client_sdk.running.rollout import Job, Rollout
from client_sdk.running.sieve import Sieve

T = TypeVar("T")
Source = Iterable[T] | AsyncIterable[T]

FILES_AN_EPISODE = 8

logger = logging.getLogger(__name__)


class Scheduler:
    """Knows all tasks that it started, so that closing the client ends those of a forgotten stream too."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    async def episodes(
        self, rollout: Rollout, jobs: Source[Job], concurrency: int
    ) -> AsyncGenerator[Episode]:
        """As they finish. An episode holds its slot until it is taken, so a slow reader pauses the source."""
        allow_open_files(concurrency)
        slots = asyncio.Semaphore(concurrency)
        ended: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
        untaken: set[asyncio.Task[Any]] = set()

        def watch(task: asyncio.Task[Any]) -> asyncio.Task[Any]:
            untaken.add(task)
            self._tasks.add(task)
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
                task = await ended.get()
                untaken.remove(task)
                episode = task.result()
                if task is not feeder:
                    yield episode
                    slots.release()
        finally:
            await cancel_all(untaken)

    async def close(self) -> None:
        await cancel_all(self._tasks)


async def each(source: Source[T]) -> AsyncIterator[T]:
    if isinstance(source, AsyncIterable):
        async for item in source:
            yield item
    else:
        for item in source:
            yield item


async def cancel_all(tasks: set[asyncio.Task[Any]]) -> None:
    async def wait(cancelled: list[asyncio.Task[Any]]) -> None:
        await asyncio.gather(*cancelled, return_exceptions=True)

    for task in tasks:
        task.cancel()
    await uninterrupted(wait(list(tasks)))


def allow_open_files(concurrency: int) -> None:
    """The usual soft limit, 1,024, is less than 1,024 agents need."""
    wanted = 1024 + FILES_AN_EPISODE * concurrency
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # macOS reports no hard limit, and has one. Past it, episodes fail with "Too many open files".
        with suppress(ValueError):
            allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


async def jobs_of(samples: Source[Sample], n: int) -> AsyncIterator[Job]:
    indices = count()
    async for sample in each(samples):
        index = next(indices)
        group_id = uuid4().hex
        fields = require_sample(sample, f"Sample {index}")
        for repeat in range(n):
            yield Job(group_id, index, repeat, fields)


async def groups_of(
    episodes: AsyncGenerator[Episode],
    n: int,
    on_episode: Callable[[Episode], object],
    advantage: Advantage,
) -> AsyncGenerator[Group]:
    waiting: dict[str, list[Episode]] = defaultdict(list)
    async with aclosing(episodes):
        async for episode in episodes:
            on_episode(episode)
            waiting[episode.group_id].append(episode)
            if len(waiting[episode.group_id]) == n:
                yield completed_group(waiting.pop(episode.group_id), advantage)


def completed_group(episodes: list[Episode], advantage: Advantage = "mean") -> Group:
    group = Group(sorted(episodes, key=lambda episode: episode.repeat_index))
    if callable(advantage):
        group.assign_advantages(of_group=advantage)
    else:
        group.assign_advantages(advantage)
    if len(group.rewards) == 1 and len(episodes) > 1:
        logger.warning(
            "Sample %d has one scored episode of %d, so it has no baseline.",
            group.sample_index,
            len(episodes),
        )
    return group


async def kept_groups(groups: AsyncGenerator[Group], sieve: Sieve) -> AsyncGenerator[Group]:
    async with aclosing(groups):
        async for group in groups:
            if await sieve.keeps(group):
                yield group


def report_failures(batch: Batch) -> None:
    failed = list(filter(failed_unscored, batch.episodes))
    if not failed:
        return
    total = counted(len(batch.episodes), "episode")
    message = f"{len(failed)} of {total} failed. The first: {failed[0].error}"
    if len(failed) == len(batch.episodes):
        raise BatchFailed(message, batch)
    logger.warning("%s", printable(message.splitlines()[0]))
