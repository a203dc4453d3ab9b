"""A buffer's work in the background: draws samples, runs their groups, and stops those that go stale."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from typing import Any
from uuid import uuid4

from client_sdk.calling import supervised, uninterrupted
from client_sdk.episode import Episode
from client_sdk.running.backlog import Entry
from client_sdk.running.options import require_count
from client_sdk.running.rollout import Job, Rollout
from client_sdk.running.scheduler import allow_open_files, cancel_all, completed_group
from client_sdk.running.sieve import Sieve
from client_sdk.running.stock import Stock
from client_sdk.running.weights_watch import WeightsWatch

CLOSED = "The buffer is closed"


class Supplier:
    """`rollout` needs connections of its own, since they belong to the loop that this runs on."""

    def __init__(
        self,
        stock: Stock,
        samples: AsyncIterator[tuple[int, dict[str, Any]]],
        rollout: Rollout,
        watch: WeightsWatch,
        sieve: Sieve,
        n: int,
        concurrency: int,
    ) -> None:
        require_count(n, "n")
        require_count(concurrency, "concurrency")
        self.stock = stock
        self._samples = samples
        self._rollout = rollout
        self._watch = watch
        self._sieve = sieve
        self._n = n
        self._concurrency = concurrency
        self._slots = asyncio.Semaphore(concurrency)
        self._groups: dict[Entry, asyncio.Task[None]] = {}
        self._drawing: asyncio.Task[None] | None = None

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._running = asyncio.run_coroutine_threadsafe(self._run(), loop)

    async def close(self) -> None:
        """From any loop. When it returns the sessions are gone, and so are the runners but for threads."""

        async def ended() -> None:
            await asyncio.wrap_future(self._running)

        self.stock.end(RuntimeError(CLOSED))
        await uninterrupted(ended())

    async def _run(self) -> None:
        watching = self._spawn(self._watch.run())
        try:
            allow_open_files(self._concurrency)
            with self.stock.wakeups.for_loop() as wait:
                while not self.stock.has_ended:
                    with self.stock.lock:
                        self._adjust()
                    await wait()
        except Exception as error:
            self.stock.end(error)
        finally:
            self.stock.end(RuntimeError(CLOSED))
            tasks = {*self._groups.values(), self._drawing}
            await cancel_all({task for task in tasks if task is not None})
            await self._watch.finish()
            await cancel_all({watching})
            await self._rollout.sessions.control.aclose()

    def _adjust(self) -> None:
        backlog = self.stock.backlog
        self._groups = {entry: task for entry, task in self._groups.items() if not task.done()}
        stale = [task for entry, task in self._groups.items() if entry not in backlog.held]
        for task in stale:
            if not task.cancelling():
                task.cancel()
        while backlog.queued and backlog.has_room(stopping=len(stale)):
            entry = backlog.admit()
            self._groups[entry] = self._spawn(self._run_group(entry))
        is_drawing = self._drawing is not None and not self._drawing.done()
        if not is_drawing and not backlog.source_has_ended and backlog.has_room(stopping=len(stale)):
            self._drawing = self._spawn(self._draw())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def on_end(task: asyncio.Task[None]) -> None:
            # A task that is cancelled before its first step never starts `work`.
            work.close()
            if not task.cancelled() and (error := task.exception()) is not None:
                self.stock.end(error)
            self.stock.wakeups.announce()

        task = asyncio.create_task(work)
        task.add_done_callback(on_end)
        return task

    async def _draw(self) -> None:
        async def next_sample() -> tuple[int, dict[str, Any]] | None:
            return await anext(self._samples, None)

        try:
            drawn = await supervised(next_sample(), timeout=None)
        except Exception as error:
            self.stock.end_source(error)
            return
        if drawn is None:
            self.stock.end_source()
        else:
            with self.stock.lock:
                self.stock.backlog.add(*drawn)

    async def _run_group(self, entry: Entry) -> None:
        group_id = uuid4().hex
        jobs = (Job(group_id, entry.index, repeat, entry.sample) for repeat in range(self._n))
        tasks = {asyncio.create_task(self._run_episode(entry, job)) for job in jobs}
        try:
            episodes = await asyncio.gather(*tasks)
        except BaseException:
            await cancel_all(tasks)
            raise
        group = completed_group(episodes, self._rollout.plan.advantage)
        kept = await supervised(self._sieve.keeps(group), timeout=None)
        self.stock.finish(entry, group, kept=kept)

    async def _run_episode(self, entry: Entry, job: Job) -> Episode:
        async with self._slots:
            with self.stock.lock:
                self.stock.backlog.begin(entry)
            return await self._rollout.run(job)
