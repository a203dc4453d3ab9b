"""One request to one worker, and its answer."""

import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager

import msgspec

from gateway_service.core.images import ImageFile
from gateway_service.engines.base import Generation, Output
from gateway_service.engines.failures import Interrupted
from gateway_service.engines.link import Link, SentOnce
from gateway_service.engines.profile import Profile
from gateway_service.errors import EngineFault

# For an engine that sends each token alone, this turns the interval into a time.
SECONDS_A_TOKEN = 0.01
LONGEST_BATCH_SECONDS = 1.0


async def generate(link: Link, profile: Profile, generation: Generation) -> AsyncGenerator[Output]:
    """Gives the same growing output after each read."""
    await profile.vet(link, generation)
    api, session = profile.api, generation.session_id
    # An abort by id also takes ids that start with it, and lingers: so each is new, and of one length.
    request_id = os.urandom(16).hex()
    body, output = SentOnce(api.request(generation, request_id)), api.output(generation, request_id)
    headers = {"X-SMG-Routing-Key": session, "x-session-id": session} if session else {}
    # vLLM answers under this id if there is one, and a proxy on the way would make one up.
    headers["X-Request-Id"] = request_id
    with _unreadable_as_fault():
        if generation.stream:
            batch_seconds = min((generation.stream_interval - 1) * SECONDS_A_TOKEN, LONGEST_BATCH_SECONDS)
            async with aclosing(link.events(api.path, body, headers, batch_seconds)) as reads:
                async for events in reads:
                    for event in events:
                        output.read(event)
                    await output.pack_experts()
                    yield output
            output.close()
        else:
            output.read(await link.fetch(api.path, body, headers))
            await output.pack_experts()
    if output.reason not in (None, "abort") and not output.tokens.ids:
        raise EngineFault("The engine finished without a token.")
    yield output
    if output.reason is None:
        raise Interrupted("ended its answer early")


async def score(link: Link, profile: Profile, ids: Sequence[int], start: int) -> list[float]:
    api = profile.api
    with _unreadable_as_fault():
        scores = api.scores(await link.fetch(api.path, api.score_request(ids, start)), ids, start)
    if len(scores) != len(ids) - start:
        raise EngineFault("The engine did not give a logprob for each token of the prompt.")
    return scores


async def expand(link: Link, profile: Profile, ids: Sequence[int], file: ImageFile) -> list[int] | None:
    api = profile.api
    with _unreadable_as_fault():
        return api.expanded_ids(await link.fetch(api.path, api.expansion_request(ids, file)))


@contextmanager
def _unreadable_as_fault() -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, ValueError) as error:
        cause = str(error)[:200]
        message = (
            f"The engine's answer cannot be trained on: an id or a logprob is missing or wrong ({cause})."
        )
        raise EngineFault(message) from None
