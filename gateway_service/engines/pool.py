"""All the workers, as one engine: which gets a request next, and when to stop trying."""

import asyncio
from collections import Counter
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, contextmanager, suppress
from time import monotonic
from typing import Any, Self

import structlog

from gateway_service.engines.base import Chunk, EngineInfo, Generation, WorkerStatus
from gateway_service.engines.failures import Interrupted, Overloaded, Silent, Unfit, WorkerFailure
from gateway_service.engines.link import open_client, worker_url
from gateway_service.engines.probe import TokenizerProbe
from gateway_service.engines.progress import Progress
from gateway_service.engines.worker import Worker
from gateway_service.errors import ContextOverflow, EngineBusy, InvalidRequest, StartupError, Unavailable

log = structlog.get_logger()

POLL_SECONDS = 2.0
CHECK_SECONDS = 20
RANKS = {"ready": 0, "paused": 1, "silent": 2, "down": 3, "unfit": 4}
TRIES_A_WORKER = 3
# A request that crashes an engine must not go on to crash them all.
MAX_INTERRUPTIONS = 4


async def _none_added() -> Collection[str]:
    return ()


class EnginePool:
    def __init__(
        self,
        urls: Sequence[str],
        *,
        api_key: str | None = None,
        wait_seconds: float = 600,
        added: Callable[[], Awaitable[Collection[str]]] = _none_added,
    ) -> None:
        """`added` gives the workers that were added at run time; all replicas poll it."""
        try:
            self._given = [worker_url(url) for url in urls]
        except InvalidRequest as error:
            raise StartupError(f"--engine: {error}") from None
        self._api_key, self._wait_seconds, self._added = api_key, wait_seconds, added
        self._interval = min(POLL_SECONDS, wait_seconds / 4)
        self._probe: TokenizerProbe | None = None
        self._workers: dict[str, Worker] = {}
        self._under_way: dict[str, Failover] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._client = open_client(self._api_key)
        self._enlist(self._given)
        self._spawn(self._poll())
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._client.close()

    @property
    def context_length(self) -> int | None:
        """The smallest among the workers, so that a session can move to any of them."""
        infos = (worker.profile.info for worker in self._workers.values() if worker.profile)
        return min((info.context_length for info in infos if info.context_length), default=None)

    def workers(self) -> list[WorkerStatus]:
        return [worker.status() for worker in self._workers.values()]

    async def describe(self) -> EngineInfo:
        """For start-up: one of the given workers must be up, and none may be unfit."""
        await self.refresh()
        given = [self._workers[url] for url in self._given]
        failures = [failure for failure in await asyncio.gather(*map(_failure_of, given)) if failure]
        for worker, failure in failures:
            if isinstance(failure, Unfit):
                raise StartupError(f"The engine at {worker.url} {failure}.")
        if failures and len(failures) == len(given):
            worker, failure = failures[0]
            raise StartupError(f"The engine at {worker.url} {failure}. Start it first, or change --engine.")
        models = (worker.profile.info.model for worker in self._workers.values() if worker.profile)
        return EngineInfo(model=next(filter(None, models), None), context_length=self.context_length)

    async def verify(self, text: str, ids: Sequence[int]) -> None:
        """From now on, a worker that can tokenize must give `ids` for `text`. Fails as `describe` does."""
        self._probe = TokenizerProbe(text, ids)
        for worker in self._workers.values():
            worker.tokenizer_probe = self._probe
        await asyncio.gather(*(_failure_of(w) for w in self._workers.values() if w.url not in self._given))
        await self.describe()

    async def admit(self, url: str) -> EngineInfo:
        """Checks a worker before it is added."""
        worker = self._worker(worker_url(url))
        if failed := await _failure_of(worker):
            _, failure = failed
            message = f"The engine at {worker.url} {failure}."
            if isinstance(failure, Unfit):
                raise InvalidRequest(message, "url")
            raise Unavailable(message)
        assert worker.profile
        return worker.profile.info

    async def refresh(self) -> None:
        """Takes in the workers that were added or removed. While the store is away, the list stands."""
        with suppress(Unavailable):
            new = self._enlist([*self._given, *map(worker_url, await self._added())])
            await asyncio.gather(*map(_failure_of, new))

    async def learn_context_length(self) -> None:
        """The first workers may have been added a moment ago, through another replica."""
        if self.context_length is None:
            if not self._workers:
                await self.refresh()
            unread = (worker for worker in self._workers.values() if not worker.profile)
            await asyncio.gather(*map(_failure_of, unread))

    async def ready(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                for worker in sorted(self._workers.values(), key=lambda worker: not worker.healthy):
                    await worker.probe()
                    if worker.healthy:
                        break
        return any(worker.healthy for worker in self._workers.values())

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk]:
        """Closing this, or cancelling its task, hangs up on the worker, which then stops."""
        progress = Progress(generation)
        failover = await self._failover(generation.worker)
        with self._tracking(generation.turn_id, failover):
            while not progress.reason:
                rest, sampled = progress.rest(), len(progress.tokens)
                worker = await failover.next()
                try:
                    async with aclosing(worker.generate(rest)) as outputs:
                        async for output in outputs:
                            progress.note(output)
                            if generation.stream and not output.reason and progress.has_news:
                                yield progress.chunk()
                except ContextOverflow:
                    if not sampled:
                        raise
                    # An engine takes a slightly shorter prompt than it can sample up to.
                    progress.reason = "length"
                except WorkerFailure as failure:
                    failover.failed(failure)
                else:
                    failover.answered(progressed=len(progress.tokens) > sampled)
                progress.settle()
        yield progress.chunk(progress.finish(progress.reason, worker.url))

    def holds_up(self, turn_id: str) -> bool:
        """Whether a turn is being sampled, by a worker that is not ready."""
        return turn_id in self._under_way and self._under_way[turn_id].is_held_up

    async def score(self, ids: Sequence[int], start: int) -> list[float]:
        """The engine's logprob of each of `ids[start:]`, at temperature 1. `start` is at least 1."""
        failover = await self._failover(None)
        while True:
            try:
                return await (await failover.next()).score(ids, start)
            except WorkerFailure as failure:
                failover.failed(failure)

    @contextmanager
    def _tracking(self, turn_id: str, failover: "Failover") -> Iterator[None]:
        if turn_id:
            self._under_way[turn_id] = failover
        try:
            yield
        finally:
            self._under_way.pop(turn_id, None)

    async def _failover(self, preferred: str | None) -> "Failover":
        if not self._workers:
            await self.refresh()
        return Failover(self._workers, preferred, self._wait_seconds)

    def _worker(self, url: str) -> Worker:
        return Worker(url, self._client, self._wait_seconds, self._probe)

    def _enlist(self, urls: Sequence[str]) -> list[Worker]:
        """Gives the workers that are new. One that is removed finishes the requests that it has."""
        for url in self._workers.keys() - urls:
            self._workers.pop(url).retired = True
        new = {url: self._worker(url) for url in urls if url not in self._workers}
        self._workers.update(new)
        for worker in new.values():
            self._spawn(worker.watch(self._interval))
        return list(new.values())

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            try:
                await self.refresh()
            except Exception:
                log.exception("engine_list_failed")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _failure_of(worker: Worker) -> tuple[Worker, WorkerFailure] | None:
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            await worker.check()
    except TimeoutError:
        return worker, Silent("does not answer")
    except WorkerFailure as failure:
        return worker, failure
    return None


class Failover:
    """The way of one generation through the workers."""

    def __init__(self, workers: Mapping[str, Worker], preferred: str | None, wait_seconds: float) -> None:
        self._workers, self._wait_seconds = workers, wait_seconds
        self._current = preferred or ""
        self._strikes: Counter[str] = Counter()
        self._interruptions = 0
        self._failure = WorkerFailure("pool is empty: add a worker")
        self._pause = 0.0
        self._progressed_at = monotonic()

    @property
    def is_held_up(self) -> bool:
        worker = self._workers.get(self._current)
        return worker is not None and worker.state != "ready"

    async def next(self) -> Worker:
        if self._pause:
            await asyncio.sleep(self._pause)
        worker = self._workers.get(self._current)
        if not worker or not worker.keeps_sessions or self._strikes[worker.url] > 1:
            worker = self._least_loaded()
        self._current = worker.url
        return worker

    def answered(self, *, progressed: bool) -> None:
        if progressed:
            self._pause, self._progressed_at = 0.0, monotonic()
        elif monotonic() - self._progressed_at > self._wait_seconds:
            raise Unavailable("The engine keeps aborting the generation.")
        else:
            self._pause = min(1.0, self._pause * 2 + 0.02)

    def failed(self, failure: WorkerFailure) -> None:
        self._failure = failure
        if isinstance(failure, Silent):
            raise self._unavailable()
        if isinstance(failure, Interrupted):
            self._strikes[self._current] += 1
            self._interruptions += 1
            self._pause = 0.1 * self._interruptions
        else:
            self._strikes[self._current] += TRIES_A_WORKER
            self._pause = 0.0

    def _least_loaded(self) -> Worker:
        """One that is down is tried last rather than never, so its return is seen at once."""
        left = [worker for worker in self._workers.values() if self._strikes[worker.url] < TRIES_A_WORKER]
        if not left or self._interruptions >= MAX_INTERRUPTIONS:
            raise self._unavailable()
        return min(left, key=lambda w: (self._strikes[w.url], RANKS[w.state], w.in_flight, w.chosen_at))

    def _unavailable(self) -> Unavailable:
        is_busy = isinstance(self._failure, Overloaded) and not self.is_held_up
        kind = EngineBusy if is_busy else Unavailable
        return kind(f"The engine {self._failure}.")
