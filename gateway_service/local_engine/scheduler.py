"""Continuous batching: each step takes one token of every running job, and a share of the new prompts."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import structlog

from gateway_service.errors import InvalidRequest, StartupError
from gateway_service.local_engine.cache import Memory, PrefixCache, shared_length
from gateway_service.local_engine.job import Job
from gateway_service.local_engine.model import Model

log = structlog.get_logger()

MAX_RUNNING = 64
MAX_RUNNING_BYTES = 4 * 2**30
PROMPT_TOKENS_A_STEP = 512
WORTH_WAITING_FOR = 16


class Scheduler:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.version = "default"
        self.paused = False
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        self._cancelled: set[Job] = set()
        self._cache = PrefixCache()
        self._wake = asyncio.Event()
        self._between_steps = asyncio.Lock()
        # Always the same thread, since each one that runs torch gets a team of its own.
        self._thread = ThreadPoolExecutor(1)

    def submit(self, job: Job) -> None:
        self.waiting.append(job)
        self._wake.set()

    def cancel(self, job: Job) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        elif job in self.running:
            self._cancelled.add(job)
            self._wake.set()

    async def pause(self, *, abort: bool) -> None:
        async with self._between_steps:
            self._abort_all(abort)
            self.paused = True

    def resume(self) -> None:
        self.paused = False
        self._wake.set()

    async def relabel(self, version: str, *, abort: bool) -> None:
        async with self._between_steps:
            self._abort_all(abort)
            self.version = version

    async def load(self, path: str, version: str | None, *, abort: bool) -> None:
        async with self._between_steps:
            try:
                model = await asyncio.get_running_loop().run_in_executor(self._thread, Model, path)
            except StartupError as error:
                raise InvalidRequest(str(error)) from None
            if model.vocab_size != self.model.vocab_size:
                raise InvalidRequest(f"The model {path!r} has another vocabulary than the running one.")
            self._abort_all(abort)
            self.model, self.version = model, version or self.version
            self._forget()

    async def flush(self) -> None:
        async with self._between_steps:
            self._forget()

    async def run(self) -> None:
        while True:
            async with self._between_steps:
                self._wake.clear()
                self._retire()
                if not self.paused:
                    self._admit()
                if busy := bool(self.running) and not self.paused:
                    await asyncio.get_running_loop().run_in_executor(self._thread, self._step)
                    self._retire()
            if not busy:
                await self._wake.wait()

    def _admit(self) -> None:
        prompt_tokens = sum(job.pending - 1 for job in self.running)
        for job in list(self.waiting):
            if len(self.running) >= MAX_RUNNING or prompt_tokens >= PROMPT_TOKENS_A_STEP:
                return
            if sum(other.memory.size for other in self.running) > MAX_RUNNING_BYTES:
                return
            opening, salt = job.ids[: job.reusable], job.request.cache_salt
            memory = self._cache.recall(opening, salt, (other.memory for other in self.running))
            # The episodes of a group come with one prompt, which only the first should compute.
            coming = (
                shared_length(other.ids, opening) for other in self.running if other.memory.salt == salt
            )
            if max(coming, default=0) < len(memory.ids) + WORTH_WAITING_FOR:
                job.memory, job.cached_tokens = memory, len(memory.ids)
                self.waiting.remove(job)
                self.running.append(job)
                prompt_tokens += job.pending - 1

    def _step(self) -> None:
        segments, room = [], PROMPT_TOKENS_A_STEP
        for job in self.running:
            segments.append(job.segment(1 + room))
            room -= len(segments[-1].ids) - 1
        try:
            results = self.model.forward(segments)
        except (RuntimeError, MemoryError):
            log.exception("forward_failed")
            for job in self.running:
                job.abort("The forward pass failed.", 500)
            return
        for job, logits in zip(self.running, results, strict=True):
            try:
                job.advance(logits, self.version)
            except ArithmeticError as error:
                log.error("sampling_failed", cause=str(error))
                job.abort(str(error), 500)

    def _retire(self) -> None:
        for job in list(self.running):
            job.publish(self.version)
            if job.finish or job in self._cancelled:
                self.running.remove(job)
                self._cache.keep(job.memory)
        self._cancelled.clear()

    def _abort_all(self, wanted: bool) -> None:
        if wanted:
            self.running += self.waiting
            self.waiting = []
            for job in self.running:
                job.abort()
            self._retire()

    def _forget(self) -> None:
        """Running jobs compute their context again, so no token follows keys from older weights."""
        self._cache.clear()
        for job in self.running:
            job.memory = Memory(job.request.cache_salt)
