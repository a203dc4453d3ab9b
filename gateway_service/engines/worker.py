"""One engine process, or one router: its health, and one request to it."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from time import monotonic

import aiohttp
import structlog

from gateway_service.engines import exchange
from gateway_service.engines.base import Generation, Output, WorkerState, WorkerStatus
from gateway_service.engines.failures import Silent, Unfit, WorkerFailure
from gateway_service.engines.inspection import read_profile
from gateway_service.engines.link import Link, Unreachable
from gateway_service.engines.probe import TokenizerProbe
from gateway_service.engines.profile import Profile

log = structlog.get_logger()

PROBE_SECONDS = 5
DEEP_PROBE_EVERY = 10
UNASKED = "has not been asked yet"


class Worker:
    def __init__(
        self, url: str, client: aiohttp.ClientSession, wait_seconds: float, probe: TokenizerProbe | None
    ) -> None:
        self.url, self.tokenizer_probe = url, probe
        self.state: WorkerState = "down"
        self.problem: str | None = UNASKED
        self.profile: Profile | None = None
        self.weight_version: str | None = None
        self.in_flight = 0
        self.chosen_at = 0.0
        self.retired = False
        self._link, self._wait_seconds = Link(url, client), wait_seconds
        self._ready_at = monotonic()
        self._misses = 0
        self._checked = False

    @property
    def healthy(self) -> bool:
        """Whether a request is worth sending. A weight update can silence an engine for a while."""
        silenced = self.state == "silent" and self._checked and not self._overdue
        return self.state in ("ready", "paused") or silenced

    @property
    def keeps_sessions(self) -> bool:
        """A paused worker does, for a while: the others are about to pause too."""
        return self.state in ("ready", "paused") and not self._overdue

    @property
    def _overdue(self) -> bool:
        return self.state != "ready" and monotonic() - self._ready_at > self._wait_seconds

    def status(self) -> WorkerStatus:
        return WorkerStatus(
            url=self.url,
            healthy=self.healthy,
            state=self.state,
            in_flight=self.in_flight,
            context_length=self.profile.info.context_length if self.profile else None,
            weight_version=self.weight_version,
            problem=self.problem and f"The engine {self.problem}.",
        )

    async def check(self) -> Profile:
        """Reads the worker's settings, anew after each outage: another model may have taken the port."""
        self._checked = False
        with self._noting_failures():
            self.profile = await read_profile(self._link, self.tokenizer_probe)
        self._checked = True
        self._become("ready")
        return self.profile

    async def probe(self) -> None:
        with suppress(WorkerFailure), self._noting_failures():
            profile = await self._known_profile()
            status, _ = await self._link.call(profile.ready_path)
            self._misses = self._misses + 1 if status != 200 else 0
            # A router has no /ready, and SGLang's can stay at 503 until some /health has succeeded.
            if status == 404 or (self._misses and self._misses % DEEP_PROBE_EVERY == 0):
                status, _ = await self._link.call("/health")
            self._become("ready" if status == 200 else "paused")

    async def watch(self, interval: float) -> None:
        while self.in_flight or not self.retired:
            await asyncio.sleep(interval)
            try:
                async with asyncio.timeout(min(PROBE_SECONDS, self._wait_seconds)):
                    await self.probe()
            except TimeoutError:
                if not self._misses or self._misses % DEEP_PROBE_EVERY:
                    self._become("silent", "does not answer")
            # A whole reply is silent for as long as it takes, so only the worker's health can tell.
            self._link.give_up(before=monotonic() - self._wait_seconds, whole_replies=self._overdue)

    async def generate(self, generation: Generation) -> AsyncGenerator[Output]:
        """Gives the same growing output after each read."""
        with self._request():
            profile = await self._known_profile()
            async with aclosing(exchange.generate(self._link, profile, generation)) as outputs:
                async for output in outputs:
                    if output.versions:
                        self.weight_version = output.versions[-1].version
                    yield output

    async def score(self, ids: Sequence[int], start: int) -> list[float]:
        with self._request():
            return await exchange.score(self._link, await self._known_profile(), ids, start)

    async def _known_profile(self) -> Profile:
        return self.profile if self.profile and self._checked else await self.check()

    @contextmanager
    def _request(self) -> Iterator[None]:
        self.in_flight += 1
        self.chosen_at = monotonic()
        try:
            with self._noting_failures():
                yield
        finally:
            self.in_flight -= 1

    @contextmanager
    def _noting_failures(self) -> Iterator[None]:
        try:
            yield
        except Silent:
            raise
        except WorkerFailure as failure:
            if isinstance(failure, Unreachable | Unfit) or not self._checked:
                self._checked = False
                self._become("unfit" if isinstance(failure, Unfit) else "down", str(failure))
            raise

    def _become(self, state: WorkerState, problem: str | None = None) -> None:
        if state == "ready":
            self._ready_at = monotonic()
        if problem != self.problem and self.problem != UNASKED:
            log.warning("engine_state", url=self.url, state=state, problem=problem)
        self.state, self.problem = state, problem
