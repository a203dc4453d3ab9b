"""One turn, from an agent's request to its stored reply. Nothing here knows of HTTP."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from gateway_service.core.conversation import Event, Started
from gateway_service.engines.waiting import Wait
from gateway_service.protocols.base import (
    CountRoute,
    TurnRoute,
    Writer,
)
from gateway_service.runtime.attempts import Attempt
from gateway_service.runtime.gateway import Gateway
from gateway_service.runtime.replica import SessionCopy
from gateway_service.turn.budget import check_budget, check_turn_limit
from gateway_service.turn.images import RequestImages
from gateway_service.turn.prompts import Received, build_prompt, decode_request, find_parent
from gateway_service.turn.recording import as_turn, report
from gateway_service.turn.sampler import Sampler


class Listener(Protocol):
    """Carries a turn's events to the agent."""

    def start(self, writer: Writer, started: Started, *, stream: bool) -> None: ...

    async def emit(self, events: Sequence[Event]) -> None:
        """Called for all that the engine sends, even where that gives no event yet."""

    async def check_awaited(self) -> None:
        """Raises if the reply can no longer reach the agent."""


async def take_turn(
    gateway: Gateway,
    session: SessionCopy,
    route: TurnRoute,
    received: Received,
    listener: Listener,
    attempt: Attempt,
    charge: Callable[[int], None] = lambda size: None,
) -> None:
    """`charge` is told the memory that the prompt takes, and may refuse it."""
    began = time.perf_counter()
    (request, writer), files = await decode_request(gateway, session, route.decode, received)
    conversation, match = await find_parent(gateway, session, request, received)
    # The turn may wait for minutes, and the caller still holds `received`.
    received.body = b""
    attempt.turn_id, attempt.request, attempt.agent = request.id, match.chain[-1], match.agent
    limit = check_turn_limit(session, match.agent)
    wait = Wait(gateway.engines.room)
    images = RequestImages(gateway, session.tree, files, request.id, wait)
    prompt = await build_prompt(gateway, session, conversation, match, images)
    sampling = check_budget(gateway, session, request, prompt)
    charge(prompt.memory())
    listener.start(writer, Started(prompt.length), stream=request.stream)

    sampler = Sampler(gateway, session, request, prompt, sampling)
    completion = await sampler.sample(listener.emit, wait)
    last_deltas, reply = sampler.parse(completion)

    turn = as_turn(request, prompt, completion, reply, attempt.began_at)
    await listener.check_awaited()
    attempt.stage = "committing"
    with attempt.waiting_for_store():
        await gateway.sessions.commit(session, turn, limit, {**prompt.images.blobs, **completion.blobs})
    report(gateway.metrics, session, turn, completion, reply, time.perf_counter() - began)
    await listener.check_awaited()
    attempt.stage = "stored"
    await listener.emit([*last_deltas, reply])
    gateway.receipts.note(session.id, turn.id)
    if len(session.tree.by_request.get(turn.request, ())) > 1:
        # Only among repeats does a receipt matter, and there a crash must not take it.
        await gateway.receipts.write_soon(session.id)


async def count_tokens(gateway: Gateway, session: SessionCopy, route: CountRoute, received: Received) -> int:
    """The number of ids that the engine would run for this request."""
    request, files = await decode_request(gateway, session, route.decode, received)
    conversation, match = await find_parent(gateway, session, request, received)
    images = RequestImages(gateway, session.tree, files, request.id, Wait(gateway.engines.room))
    return (await build_prompt(gateway, session, conversation, match, images)).length
