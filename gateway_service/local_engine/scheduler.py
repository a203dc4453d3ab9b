"""Continuous batching: each step takes one token of every running job, and a share of the new prompts."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import structlog

from gateway_service.errors import InvalidRequest, StartupError
from gateway_service.local_engine.adapter import Adapter
from gateway_service.local_engine.cache import Memory, PrefixCache, shared_length
from gateway_service.local_engine.job import Job
from gateway_service.local_engine.model import Model

log = structlog.get_logger()

T = TypeVar("T")

MAX_RUNNING = 64
MAX_RUNNING_BYTES = 4 * 2**30
PROMPT_TOKENS_A_STEP = 512
WORTH_WAITING_FOR = 16


class Scheduler:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.version = "default"
        self.adapters: dict[str, Adapter] = {}
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        self._cancelled: set[Job] = set()
        self._cache = PrefixCache()
        self._wake = asyncio.Event()
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._between_steps = asyncio.Condition()
        # Always the same thread, since each one that runs torch gets a team of its own.
        self._thread = ThreadPoolExecutor(1)

    @property
    def paused(self) -> bool:
        return not self._unpaused.is_set()

    async def adapter(self, name: str) -> Adapter:
        """Looked up after a pause, in which a trainer may be replacing it."""
        await self._unpaused.wait()
        if name not in self.adapters:
            raise InvalidRequest(f"Got LoRA adapter that has never been loaded: {name}")
        return self.adapters[name]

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
            self._unpaused.clear()
            self._between_steps.notify_all()

    def resume(self) -> None:
        self._unpaused.set()
        self._wake.set()

    async def relabel(self, version: str, *, abort: bool) -> None:
        async with self._between_steps:
            self._abort_all(abort)
            self.version = version

    async def load(self, path: str, version: str | None, *, abort: bool) -> None:
        async with self._between_steps:
            in_use = (job.adapter for job in (*self.running, *self.waiting) if job.adapter)
            adapters = {*self.adapters.values(), *in_use}
            model = await self._from_disk(lambda: self._next_model(path, adapters))
            self._abort_all(abort)
            self.model, self.version = model, version or self.version
            self._forget()

    async def load_adapter(self, name: str, folder: str) -> None:
        async with self._between_steps:
            if name in self.adapters:
                raise InvalidRequest(f"The adapter {name!r} is already loaded. Unload it first.")
            self.adapters[name] = await self._from_disk(lambda: self.model.load_adapter(name, folder))

    async def unload_adapter(self, name: str) -> None:
        """Waits for the requests that use it. In a pause they would never end, so they are aborted."""
        async with self._between_steps:
            if (adapter := self.adapters.pop(name, None)) is None:
                raise InvalidRequest(f"The adapter {name!r} is not loaded.")

            def users() -> list[Job]:
                return [job for job in (*self.running, *self.waiting) if job.adapter is adapter]

            await self._between_steps.wait_for(lambda: self.paused or not users())
            self._abort(users())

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

    async def _from_disk(self, read: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, read)
        except StartupError as error:
            raise InvalidRequest(str(error)) from None

    def _next_model(self, path: str, adapters: set[Adapter]) -> Model:
        model = Model(path)
        if model.vocab_size != self.model.vocab_size:
            raise InvalidRequest(f"The model {path!r} has another vocabulary than the running one.")
        if model.placeholder != self.model.placeholder:
            raise InvalidRequest(f"The model {path!r} does not take images as the running one does.")
        for adapter in adapters:
            model.check_fits(adapter)
        return model

    def _admit(self) -> None:
        prompt_tokens = sum(job.pending - 1 for job in self.running)
        for job in list(self.waiting):
            if len(self.running) >= MAX_RUNNING or prompt_tokens >= PROMPT_TOKENS_A_STEP:
                return
            if sum(other.memory.size for other in self.running) > MAX_RUNNING_BYTES:
                return
            opening, scope = job.ids[: job.reusable], job.memory.scope
            memory = self._cache.recall(opening, scope, (other.memory for other in self.running))
            # The episodes of a group come with one prompt, which only the first should compute.
            coming = (
                shared_length(other.ids, opening) for other in self.running if other.memory.scope == scope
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
        self._between_steps.notify_all()

    def _abort_all(self, wanted: bool) -> None:
        if wanted:
            self._abort([*self.running, *self.waiting])

    def _abort(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.abort()
        self.running += [job for job in self.waiting if job.finish]
        self.waiting = [job for job in self.waiting if not job.finish]
        self._retire()

    def _forget(self) -> None:
        """Running jobs compute their context again, so no token follows keys from older weights."""
        self._cache.clear()
        for job in self.running:
            job.memory = Memory(job.memory.scope)
