"""Whether a worker gives what a session records: by its flags, or else by a request for one token."""

import asyncio
from collections.abc import Sequence
from time import monotonic

from msgspec.structs import replace

from client_sdk.records import NEUTRAL_SAMPLING, Recordable, Sampling
from gateway_service.core.routing import Routing
from gateway_service.engines import exchange
from gateway_service.engines.base import Generation
from gateway_service.engines.experts import WantedExperts
from gateway_service.engines.failures import Interrupted
from gateway_service.engines.link import Link
from gateway_service.engines.profile import Profile
from gateway_service.errors import CannotRecord, EngineFault, InvalidRequest

# The workers behind a router can be restarted with the flag, and nothing shows it.
REFUSAL_SECONDS = 5
BEHIND_A_ROUTER = "Its router may drop the request's fields: give the gateway the workers' own URLs"

Question = tuple[Recordable, Routing | int]


class RecordingCheck:
    """For one worker, until its settings are read anew."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._answers: dict[Question, tuple[str | None, float]] = {}
        """The problem, if there is one, and when it was found."""
        self._trying = asyncio.Lock()

    async def vet(self, profile: Profile, routing: Routing | None, masked: Sequence[Sampling]) -> None:
        if routing:
            await self._vet_experts(profile, routing)
        for sampling in masked:
            await self._vet_mask(profile, sampling)

    async def _vet_experts(self, profile: Profile, routing: Routing) -> None:
        if not _is_stated(profile, "routed_experts"):
            # The start shows whether that field gets through too.
            trial = replace(_trial(top_k=1), experts=WantedExperts(routing, 1))
            await self._try(profile, ("routed_experts", routing), trial)

    async def _vet_mask(self, profile: Profile, sampling: Sampling) -> None:
        top_k = 1 if sampling.temperature == 0 else sampling.top_k or -1
        if profile.largest_mask and top_k > profile.largest_mask:
            limit = f"--sampling-mask-max-tokens {profile.largest_mask}"
            raise CannotRecord("sampling_mask", f"It runs with {limit}, and `top_k` is {top_k}")
        if not _is_stated(profile, "sampling_mask"):
            await self._try(profile, ("sampling_mask", top_k), replace(_trial(top_k), sampling_mask=True))

    async def _try(self, profile: Profile, question: Question, trial: Generation) -> None:
        if self._is_open(question):
            async with self._trying:
                if self._is_open(question):
                    self._answers[question] = await self._problem_with(profile, trial), monotonic()
        if problem := self._answers[question][0]:
            raise CannotRecord(question[0], problem)

    def _is_open(self, question: Question) -> bool:
        if question not in self._answers:
            return True
        problem, found_at = self._answers[question]
        return problem is not None and monotonic() - found_at > REFUSAL_SECONDS

    async def _problem_with(self, profile: Profile, trial: Generation) -> str | None:
        try:
            outputs = [output async for output in exchange.generate(self._link, profile, trial)]
        except (EngineFault, InvalidRequest) as failure:
            problem = str(failure).rstrip(".")
            return f"{problem}. {BEHIND_A_ROUTER}" if profile.is_router else problem
        if outputs[-1].reason == "abort":
            raise Interrupted("aborted a question about what it can record")
        return None


def _is_stated(profile: Profile, name: Recordable) -> bool:
    if remedy := profile.record_remedies.get(name):
        raise CannotRecord(name, remedy)
    return name in profile.record_remedies


def _trial(top_k: int) -> Generation:
    """Streamed, since only the wait for a stream has a limit while vLLM is paused."""
    sampling = replace(NEUTRAL_SAMPLING, top_k=top_k, max_tokens=1)
    return Generation(prompt=[b"1,2,3"], prompt_tokens=3, sampling=sampling, stop_ids=(), stream=True)
