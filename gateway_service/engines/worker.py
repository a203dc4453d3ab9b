"""One engine process, or one router: the probes of it, and what its answers say of its health."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager, nullcontext, suppress
from functools import partial
from itertools import count
from time import monotonic

import aiohttp

from gateway_service.core.images import ImageFile, Marker
from gateway_service.engines import exchange
from gateway_service.engines.base import Generation, Output, WorkerState, WorkerStatus
from gateway_service.engines.failures import Overloaded, Unfit, WorkerFailure, refusal
from gateway_service.engines.health import Health
from gateway_service.engines.images import ImageMeter
from gateway_service.engines.inspection import read_profile
from gateway_service.engines.lineage import Lineage, read_weights
from gateway_service.engines.link import CalledOff, Link, Removed, TimedOut, Unreachable
from gateway_service.engines.probe import TokenizerProbe, compare_tokenizers
from gateway_service.engines.profile import Profile
from gateway_service.engines.pushes import Pushes
from gateway_service.engines.recording import RecordingCheck
from gateway_service.engines.weights import HeldWeights
from gateway_service.errors import EngineFault, GatewayError, NoImages

PROBE_SECONDS = 5
DEEP_PROBE_EVERY = 10
TOKENIZER_PROBE_EVERY = 3
HAND_OVER_SECONDS = 1.5


class Worker:
    def __init__(
        self,
        url: str,
        client: aiohttp.ClientSession,
        wait_seconds: float,
        probe: TokenizerProbe | None,
        pushes: Pushes,
    ) -> None:
        self.url, self.tokenizer_probe = url, probe
        self.health = Health(url, wait_seconds)
        self.profile: Profile | None = None
        self.weights = HeldWeights(url, pushes)
        self._last_label: str | None = None
        self.in_flight = 0
        self.chosen_at = 0.0
        self.retired_at: float | None = None
        self._link, self._wait_seconds = Link(url, client), wait_seconds
        self.recording = RecordingCheck(self._link)
        self._images = ImageMeter(self._link)
        self._lineage = Lineage()
        self._misses = 0
        self._checked = False
        self._checking = asyncio.Lock()

    @property
    def healthy(self) -> bool:
        """Whether a request is worth sending. A weight update can silence an engine for a while."""
        state = self.health.state
        silenced = state == "silent" and self._checked and not self.health.is_overdue
        return state in ("ready", "paused") or silenced

    @property
    def keeps_sessions(self) -> bool:
        """A paused worker does, for a while: the others are about to pause too."""
        return self.health.state in ("ready", "paused") and not self.health.is_overdue

    def may_serve(self, generation: Generation | None) -> bool:
        """As far as the probes have shown."""
        if self.health.state != "ready" and not self.health.is_due_a_trial:
            return False
        return generation is None or self.weights.may_suit(self.weights.oldest_allowed(generation))

    def status(self) -> WorkerStatus:
        return WorkerStatus(
            url=self.url,
            healthy=self.healthy,
            state=self.health.state,
            in_flight=self.in_flight,
            context_length=self.profile.info.context_length if self.profile else None,
            weight_version=self._last_label,
            problem=self.health.problem or self.weights.problem,
        )

    async def check(self) -> Profile:
        """Reads the worker's settings, anew after each outage: another model may have taken the port."""
        self._checked = False
        with self._noting_outages():
            profile = await read_profile(self._link, self.tokenizer_probe)
            await self._recognise(profile)
        self.profile, self._checked = profile, True
        self._images.forget()
        self.recording = RecordingCheck(self._link)
        self.health.probed("ready")
        return profile

    async def known_profile(self) -> Profile:
        if self.profile and self._checked:
            return self.profile
        # Requests that come together wait for one check, and check for themselves only if that fails.
        was_first = not self._checking.locked()
        async with self._checking:
            if was_first:
                return await self.check()
        return self.profile if self.profile and self._checked else await self.check()

    async def probe(self, *, tokenizer: bool = False) -> None:
        """A port that is forwarded stays open while its worker is dead or is replaced."""
        with suppress(WorkerFailure), self._noting_outages():
            profile = await self.known_profile()
            if profile.broken_routes and await profile.broken_routes.has_one_mended(self._link):
                profile = await self.check()
            await self._recognise(profile)
            if tokenizer and self.tokenizer_probe and profile.has_tokenizer:
                await compare_tokenizers(self._link, self.tokenizer_probe)
            state: WorkerState = "ready" if await self._is_ready(profile) else "paused"
            # A failure that was seen meanwhile is the later news.
            if self._checked:
                self.health.probed(state)

    async def watch(self, interval: float) -> None:
        for number in count(1):
            await asyncio.sleep(interval)
            if self.retired_at and not self.in_flight:
                return
            try:
                async with asyncio.timeout(min(PROBE_SECONDS, self._wait_seconds)):
                    await self.probe(tokenizer=number % TOKENIZER_PROBE_EVERY == 0)
            except TimeoutError:
                if not self._misses or self._misses % DEEP_PROBE_EVERY:
                    self.health.probed("silent", "does not answer")
            # A whole reply is silent for as long as it takes, so only the worker's standing can tell.
            limit = monotonic() - self._wait_seconds
            is_overdue = self.health.is_overdue or (self.retired_at is not None and self.retired_at < limit)
            self._link.give_up(TimedOut, before=limit, whole_replies=is_overdue)

    def hand_over(self) -> None:
        """Ends the waits on a removed worker, which may never answer: trainers put theirs to sleep."""
        if self.retired_at and self.retired_at < (limit := monotonic() - HAND_OVER_SECONDS):
            self._link.give_up(Removed, before=limit, whole_replies=True)

    async def generate(self, profile: Profile, generation: Generation) -> AsyncGenerator[Output]:
        """Gives the same growing output after each read."""
        routing = generation.experts.routing if generation.experts else None
        expected, ask = self.weights.oldest_allowed(generation), partial(self._recognise, profile)
        with self._judging():
            await self.weights.require(expected, generation.session_began, ask)
            await self.recording.vet(
                profile, routing, [generation.sampling] if generation.sampling_mask else []
            )
            guard = self._images.guarding(profile, generation.images) if generation.images else nullcontext()
            async with guard, aclosing(exchange.generate(self._link, profile, generation)) as outputs:
                async for output in outputs:
                    if output.versions:
                        self._last_label = output.versions[-1].version
                    await self.weights.vet(output, expected, ask)
                    yield output
        if output.tokens.ids:
            self.health.succeeded()

    async def score(self, profile: Profile, ids: Sequence[int], start: int) -> list[float]:
        with self._judging():
            return await exchange.score(self._link, profile, ids, start)

    async def image_tokens(self, profile: Profile, marker: Marker, file: ImageFile) -> int:
        with self._judging():
            return await self._images.tokens(profile, marker, file)

    async def image_problem(self, marker: Marker) -> str | None:
        """Only a worker that is ready and was started for images is tried now: another may be asleep."""
        profile = self.profile
        if profile is None or not profile.is_set_for_images:
            return str(NoImages(profile.image_remedy)) if profile and profile.image_remedy else None
        try:
            if await self._is_ready(profile):
                await self._images.prove(profile, marker)
        except (WorkerFailure, GatewayError) as failure:
            return str(failure)
        return None

    @contextmanager
    def taken(self) -> Iterator[None]:
        self.in_flight += 1
        self.chosen_at = monotonic()
        self.health.chosen()
        try:
            yield
        finally:
            self.in_flight -= 1

    async def _recognise(self, profile: Profile) -> None:
        if not profile.is_router:
            weights = await read_weights(self._link)
            self._lineage.admit(weights)
            if weights.weight_version is not None:
                self._last_label = weights.weight_version
                self.weights.told(weights.weight_version)

    async def _is_ready(self, profile: Profile) -> bool:
        status, _ = await self._link.call(profile.ready_path)
        if status in (502, 504):
            raise refusal(status, "")
        self._misses = self._misses + 1 if status != 200 else 0
        # SGLang's /ready can stay at 503 until some /health has succeeded.
        if profile.ready_path == "/ready" and (status == 404 or (self._misses or 1) % DEEP_PROBE_EVERY == 0):
            status, _ = await self._link.call("/health")
        return status == 200

    @contextmanager
    def _judging(self) -> Iterator[None]:
        """One that is only slow or busy has done nothing wrong."""
        try:
            yield
        except (CalledOff, Overloaded):
            raise
        except (Unreachable, Unfit) as failure:
            self._note_outage(failure)
            raise
        except WorkerFailure as failure:
            self._checked = False
            self.weights.lost_sight()
            self.health.failed(f"The engine {failure}.")
            raise
        except EngineFault as fault:
            self.health.failed(str(fault))
            raise

    @contextmanager
    def _noting_outages(self) -> Iterator[None]:
        try:
            yield
        except CalledOff:
            raise
        except WorkerFailure as failure:
            self._note_outage(failure)
            raise

    def _note_outage(self, failure: WorkerFailure) -> None:
        self._checked = False
        self.weights.lost_sight()
        if isinstance(failure, Unfit):
            self.health.probed("unfit", str(failure))
        else:
            self._lineage.lost_sight()
            self.health.probed("down", str(failure))


async def probe_all(workers: Iterable[Worker]) -> None:
    """Of one that is slow to answer, what was known stands."""
    with suppress(TimeoutError):
        async with asyncio.timeout(PROBE_SECONDS):
            await asyncio.gather(*(worker.probe() for worker in workers))
