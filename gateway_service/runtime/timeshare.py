"""Runs work that has checkpoints so that none holds up another, even where size does not tell its time."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Event, Lock
from typing import TypeVar

from gateway_service.core.checkpoints import Halted, run_checked

T = TypeVar("T")

MOST_UNDER_WAY = 64
ON_LOOP_SECONDS = 0.005
FIRST_RANK_SECONDS = 0.01
# Unasked, Python hands the interpreter over only after 5 ms, and a turn needs it back dozens of times.
SLICE_SECONDS = 0.00025
PAUSE_SECONDS = 0.00002


@dataclass(eq=False)
class _Job:
    seconds: float
    """What it is sure to take, and all that it has taken."""
    came_at: float = field(default_factory=time.monotonic)
    resumed_at: float = 0.0
    is_abandoned: bool = False
    may_run: Event = field(default_factory=Event)

    def rank(self) -> tuple[int, float]:
        """It falls back each time that its seconds double. Within a rank, jobs finish in order."""
        doublings = int(self.seconds / FIRST_RANK_SECONDS).bit_length()
        return -1 if self.is_abandoned else doublings, self.came_at


class Timeshare:
    """Each job has a thread, but only one runs at a time: that which has taken least so far."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MOST_UNDER_WAY, "timeshare")
        self._places = asyncio.Semaphore(MOST_UNDER_WAY)
        self._lock = Lock()
        self._jobs: list[_Job] = []
        self._running: _Job | None = None
        self._is_closed = False

    async def run(self, work: Callable[[], T], *, small: bool, least_seconds: float = 0.0) -> T:
        """Small work is tried on the event loop first, and begun anew if it proves slow.

        Work whose caller is cancelled ends at its next checkpoint.
        """
        if small:
            with suppress(Halted):
                return _within(ON_LOOP_SECONDS, work)
        job, loop = _Job(least_seconds), asyncio.get_running_loop()
        try:
            # A job keeps its place until its result is taken, or results would pile up behind a busy loop.
            async with self._places:
                return await loop.run_in_executor(self._threads, self._run, job, work)
        finally:
            job.is_abandoned = True

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)

    def _run(self, job: _Job, work: Callable[[], T]) -> T:
        with self._lock:
            self._jobs.append(job)
            if self._running is None:
                self._hand_over()
        try:
            self._wait(job)
            return run_checked(work, lambda: self._give_way(job))
        finally:
            with self._lock:
                self._jobs.remove(job)
                self._hand_over()

    def _give_way(self, job: _Job) -> None:
        if (took := time.monotonic() - job.resumed_at) < SLICE_SECONDS:
            return
        job.seconds += took
        time.sleep(PAUSE_SECONDS)
        with self._lock:
            job.may_run.clear()
            self._hand_over()
        self._wait(job)

    def _hand_over(self) -> None:
        self._running = min(self._jobs, key=_Job.rank, default=None)
        if self._running:
            self._running.may_run.set()

    def _wait(self, job: _Job) -> None:
        job.may_run.wait()
        if job.is_abandoned or self._is_closed:
            raise Halted
        job.resumed_at = time.monotonic()


def _within(seconds: float, work: Callable[[], T]) -> T:
    """Of CPU time, or quick work would be sent to wait behind the threads just when they are busiest."""
    deadline, cpu_deadline = time.monotonic() + seconds, time.thread_time() + seconds

    def check() -> None:
        # The clock is much cheaper to read.
        if time.monotonic() > deadline and time.thread_time() > cpu_deadline:
            raise Halted

    return run_checked(work, check)
