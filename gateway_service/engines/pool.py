"""All the workers, as one engine."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import aclosing, contextmanager, suppress
from time import monotonic
from typing import Any, Self, TypeVar

import structlog
from msgspec.structs import replace

from client_sdk.records import NEUTRAL_SAMPLING, Sampling
from gateway_service.core.images import ImageFile, Marker
from gateway_service.core.routing import Routing
from gateway_service.core.tokens import ids_json
from gateway_service.engines.base import Chunk, EngineInfo, Generation, WorkerStatus
from gateway_service.engines.failover import SETBACKS, Failover
from gateway_service.engines.failures import Refused, Unfit, WorkerFailure
from gateway_service.engines.link import open_client, worker_url
from gateway_service.engines.probe import TokenizerProbe
from gateway_service.engines.profile import Profile
from gateway_service.engines.progress import Progress
from gateway_service.engines.pushes import Exchange, Pushes
from gateway_service.engines.waiting import Wait, WaitingRoom
from gateway_service.engines.worker import Worker, probe_all
from gateway_service.errors import (
    ContextOverflow,
    EngineFault,
    FallenBack,
    GatewayError,
    InvalidRequest,
    StartupError,
    Unavailable,
    Unlabelled,
)

log = structlog.get_logger()

T = TypeVar("T")

POLL_SECONDS = 2.0
CHECK_SECONDS = 20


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
        pushes: Exchange | None = None,
        room: WaitingRoom | None = None,
    ) -> None:
        """All replicas poll `added`, for the workers that were added at run time, and `pushes`."""
        try:
            self._given = [worker_url(url) for url in urls]
        except InvalidRequest as error:
            raise StartupError(f"--engine: {error}") from None
        self._api_key, self._wait_seconds, self._added = api_key, wait_seconds, added
        self._pushes, self.room = Pushes(pushes), room or WaitingRoom()
        self._interval = min(POLL_SECONDS, wait_seconds / 4)
        self._probe: TokenizerProbe | None = None
        self._workers: dict[str, Worker] = {}
        self._retired: list[Worker] = []
        self.on_failure: Callable[[], None] = lambda: None
        self._under_way: dict[str, Failover] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._client = open_client(self._api_key)
        self._enlist(self._given)
        self._spawn(self._poll())
        self._spawn(self._relieve_retired())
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

    async def verify(self, text: str, ids: Sequence[int], special: Sequence[TokenizerProbe] = ()) -> None:
        """From now on, a worker that can tokenize must give `ids` for `text`. Fails as `describe` does."""
        self._probe = TokenizerProbe(text, ids, special)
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
        if any(worker.healthy for worker in self._workers.values()):
            return True
        # A balancer that heeds this answer sends no request by which a failing worker could come back.
        for worker in self._workers.values():
            if worker.health.is_due_a_trial and not worker.in_flight:
                self._spawn(self._try_out(worker))
        return False

    async def latest_weights(self) -> str | None:
        """As the workers tell now. A dead one may be of an earlier run, so it counts only if all are."""
        await self.refresh()
        await probe_all(self._workers.values())
        await self._pushes.share()
        workers = [one for one in self._workers.values() if one.healthy] or self._workers.values()
        return self.latest_of(filter(None, (worker.weights.label for worker in workers)))

    def latest_of(self, labels: Iterable[str]) -> str | None:
        """Where it cannot be told which of two is later, the first stands."""
        return self._pushes.latest(labels)

    async def generate(self, generation: Generation, wait: Wait | None = None) -> AsyncGenerator[Chunk]:
        """Closing this, or cancelling its task, hangs up on the worker, which then stops."""
        progress = Progress(generation)
        failover = await self._failover(generation.worker, wait)
        with self._tracking(generation.turn_id, failover):
            while not progress.is_done:
                rest, sampled = progress.rest(), len(progress.tokens)
                worker = await failover.next(rest)
                # What an agent has been given cannot be taken back, so a trial is not streamed to it.
                passes_on = generation.stream and worker.health.state != "failing"
                with worker.taken():
                    if not (profile := await failover.profile_of(worker)):
                        continue
                    try:
                        async with aclosing(worker.generate(profile, rest)) as outputs:
                            async for output in outputs:
                                progress.note(output)
                                if passes_on and not output.reason and progress.has_news:
                                    yield progress.chunk()
                    except ContextOverflow:
                        if not sampled:
                            raise
                        progress.overflowed()
                    except SETBACKS as setback:
                        if isinstance(setback, Refused) or not isinstance(
                            setback, InvalidRequest | FallenBack
                        ):
                            self.on_failure()
                        if isinstance(setback, EngineFault | FallenBack | Unlabelled):
                            progress.take_back(setback)
                        failover.failed(setback)
                    else:
                        failover.answered(progressed=progress.has_advanced)
                progress.settle()
        assert progress.reason
        yield progress.chunk(progress.finish(progress.reason, worker.url, waited=failover.wait.has_begun))

    def holds_up(self, turn_id: str) -> bool:
        """Whether a turn is being sampled, by a worker that is not ready, or has had to wait for one."""
        return turn_id in self._under_way and self._under_way[turn_id].is_held_up

    async def score(self, ids: Sequence[int], start: int) -> list[float]:
        """The engine's logprob of each of `ids[start:]`, at temperature 1. `start` is at least 1."""
        return await self._ask(lambda worker, profile: worker.score(profile, ids, start))

    async def image_tokens(
        self, marker: Marker, file: ImageFile, *, preferred: str | None, turn_id: str, wait: Wait
    ) -> int:
        return await self._ask(
            lambda worker, profile: worker.image_tokens(profile, marker, file), preferred, turn_id, wait
        )

    async def prove_images(self, marker: Marker) -> None:
        """For start-up. A worker that fails still serves text, and each is tried before its first image."""

        async def prove(worker: Worker) -> None:
            if problem := await worker.image_problem(marker):
                log.warning("images_refused", engine=worker.url, reason=problem)

        with suppress(TimeoutError):
            async with asyncio.timeout(CHECK_SECONDS):
                await asyncio.gather(*map(prove, self._workers.values()))

    async def vet_recording(self, routing: Routing | None, masked: Sequence[Sampling]) -> None:
        """Some worker must give these experts, and masks under each sampling. Turns pass the others over."""
        failover = await self._failover(None, Wait(WaitingRoom()))
        with suppress(TimeoutError):
            async with asyncio.timeout(min(CHECK_SECONDS, self._wait_seconds)):
                while True:
                    worker = await failover.next()
                    # What was last known will do, so that sessions can be created in an outage.
                    if profile := worker.profile or await failover.profile_of(worker):
                        try:
                            return await worker.recording.vet(profile, routing, masked)
                        except SETBACKS as setback:
                            failover.failed(setback)
        raise Unavailable("The engine is paused or silent, and has yet to show what it can record.")

    async def _ask(
        self,
        question: Callable[[Worker, Profile], Awaitable[T]],
        preferred: str | None = None,
        turn_id: str = "",
        wait: Wait | None = None,
    ) -> T:
        failover = await self._failover(preferred, wait)
        with self._tracking(turn_id, failover):
            while True:
                worker = await failover.next()
                with worker.taken():
                    if profile := await failover.profile_of(worker):
                        try:
                            return await question(worker, profile)
                        except SETBACKS as setback:
                            failover.failed(setback)

    async def _try_out(self, worker: Worker) -> None:
        ids = self._probe.ids if self._probe else [0]
        sampling = replace(NEUTRAL_SAMPLING, max_tokens=2)
        trial = Generation(prompt=[ids_json(ids)], prompt_tokens=len(ids), sampling=sampling, stop_ids=[])
        with worker.taken(), suppress(WorkerFailure, GatewayError):
            async for _ in worker.generate(await worker.known_profile(), trial):
                pass

    @contextmanager
    def _tracking(self, turn_id: str, failover: Failover) -> Iterator[None]:
        if turn_id:
            self._under_way[turn_id] = failover
        try:
            yield
        finally:
            self._under_way.pop(turn_id, None)

    async def _failover(self, preferred: str | None, wait: Wait | None) -> Failover:
        if not self._workers:
            await self.refresh()
        return Failover(self._workers, preferred, self._wait_seconds, wait or Wait(self.room))

    def _worker(self, url: str) -> Worker:
        return Worker(url, self._client, self._wait_seconds, self._probe, self._pushes)

    def _enlist(self, urls: Sequence[str]) -> list[Worker]:
        """Gives the workers that are new."""
        for url in self._workers.keys() - urls:
            self._retired.append(self._workers.pop(url))
            self._retired[-1].retired_at = monotonic()
        new = {url: self._worker(url) for url in urls if url not in self._workers}
        self._workers.update(new)
        for worker in new.values():
            self._spawn(worker.watch(self._interval))
        return list(new.values())

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            try:
                await self._pushes.share()
                await self.refresh()
            except Exception:
                log.exception("engine_list_failed")

    async def _relieve_retired(self) -> None:
        """With nowhere else to go, a reply waits for the worker that it has."""
        while True:
            await asyncio.sleep(self._interval / 4)
            self._retired = [worker for worker in self._retired if worker.in_flight]
            if any(worker.health.state == "ready" for worker in self._workers.values()):
                for worker in self._retired:
                    worker.hand_over()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _failure_of(worker: Worker) -> tuple[Worker, WorkerFailure] | None:
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            await worker.check()
    except TimeoutError:
        return worker, WorkerFailure("does not answer")
    except WorkerFailure as failure:
        return worker, failure
    return None
