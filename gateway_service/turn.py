"""One turn, from an agent's request to its stored reply. Nothing here knows of HTTP."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import msgspec
import structlog
from msgspec.structs import replace

from client_sdk.records import FinishReason, Sampling
from gateway_service.conversation import Conversation, Message, TurnRequest
from gateway_service.engines.base import Generation
from gateway_service.errors import InvalidRequest, SessionFull
from gateway_service.events import Event, Reply, Started
from gateway_service.gateway import Gateway
from gateway_service.prompts import Prompt, build_prompt
from gateway_service.protocols.base import WireProtocol, Writer
from gateway_service.protocols.reader import Reader
from gateway_service.replica import SessionCopy
from gateway_service.sampler import Sample, sample_reply
from gateway_service.sessions.forks import explain_fork
from gateway_service.sessions.matching import Match, find_match
from gateway_service.sessions.sampling import room_for_reply, sampling_in_force
from gateway_service.sessions.turns import Frame, Turn, pack_ids, pack_logprobs

T = TypeVar("T")

log = structlog.get_logger()

LARGE_BODY_BYTES = 2**20


class Listener(Protocol):
    """Carries a turn's events to the agent."""

    def start(self, writer: Writer, started: Started, *, stream: bool) -> None: ...

    async def emit(self, events: Sequence[Event]) -> None:
        """Called for all that the engine sends, even where that gives no event yet."""


async def take_turn(
    gateway: Gateway, session: SessionCopy, protocol: WireProtocol, body: bytes, listener: Listener
) -> None:
    began = time.perf_counter()
    request, writer = await _decode(gateway, session, protocol.decode, body)
    conversation, match = await _find_parent(gateway, session, request, body)
    prompt = await build_prompt(gateway, session, conversation, match)
    sampling = _budget(gateway, session, request, prompt)

    listener.start(writer, Started(prompt.length), stream=request.stream)
    parser = gateway.codec.parser(conversation, prompt.context, sampling.stop or ())
    generation = _generation(gateway, session, request, prompt, sampling)
    sample = await sample_reply(gateway.engines, generation, lambda ids: listener.emit(parser.feed(ids)))

    cut = sample.finish.reason == "length"
    last_deltas, message = parser.finish(cut=cut)
    reply = _reply(gateway, request, prompt, sample, message, cut=cut, stop_string=parser.stop_string)

    turn = _turn(request, conversation, match, prompt, sampling, sample, reply)
    await gateway.sessions.commit(session, turn)
    _report(gateway, session, turn, reply, sample, time.perf_counter() - began)
    await listener.emit([*last_deltas, reply])


async def count_tokens(
    gateway: Gateway, session: SessionCopy, decode: Callable[[bytes, Reader], TurnRequest], body: bytes
) -> int:
    """The number of ids that the engine would get for this request."""
    request = await _decode(gateway, session, decode, body)
    conversation, match = await _find_parent(gateway, session, request, body)
    return (await build_prompt(gateway, session, conversation, match)).length


async def _decode(
    gateway: Gateway, session: SessionCopy, decode: Callable[[bytes, Reader], T], body: bytes
) -> T:
    reader = Reader(session.seen, replace_images=gateway.settings.replace_images)
    try:
        return await gateway.compute(lambda: decode(body, reader), large=len(body) > LARGE_BODY_BYTES)
    finally:
        session.note_seen(reader.new_bytes)


async def _find_parent(
    gateway: Gateway, session: SessionCopy, request: TurnRequest, body: bytes
) -> tuple[Conversation, Match]:
    header, sent = session.header, request.conversation
    template_kwargs = sent.template_kwargs | header.options.template_kwargs
    conversation = replace(sent, template_kwargs=template_kwargs, date=header.created_at)
    match = await gateway.compute(
        lambda: find_match(session.tree, conversation), large=len(body) > LARGE_BODY_BYTES
    )
    return conversation, match


def _budget(gateway: Gateway, session: SessionCopy, request: TurnRequest, prompt: Prompt) -> Sampling:
    options, settings, tree = session.header.options, gateway.settings, session.tree
    room = room_for_reply(prompt.length, gateway.context_length, options)
    if len(tree.turns) >= settings.max_session_turns:
        raise SessionFull(f"The session has reached its limit of {settings.max_session_turns} turns.")
    if tree.tokens + len(prompt.context.ids) >= settings.max_session_tokens:
        raise SessionFull(
            f"The session has reached its limit of {settings.max_session_tokens} stored tokens."
        )
    check_logit_bias(request.sampling, gateway.codec.vocab_size)
    return sampling_in_force(options.sampling, request.sampling, room=room, seed=session.next_seed())


def check_logit_bias(sampling: Sampling, vocab_size: int) -> None:
    """An id outside the vocabulary would kill the engine."""
    for token_id in sampling.logit_bias or ():
        if not 0 <= token_id < vocab_size:
            raise InvalidRequest(
                f"`logit_bias`: {token_id} is not an id from 0 to {vocab_size - 1}", "logit_bias"
            )


def _generation(
    gateway: Gateway, session: SessionCopy, request: TurnRequest, prompt: Prompt, sampling: Sampling
) -> Generation:
    options, latest = session.header.options, session.tree.latest
    return Generation(
        prompt=prompt.json_parts,
        sampling=sampling,
        stop_ids=gateway.codec.stop_ids,
        json_schema=prompt.context.json_schema,
        top_logprobs=request.top_logprobs or 0,
        stream=request.stream,
        decode=gateway.codec.decode,
        session_id=session.id,
        cache_salt=options.cache_salt,
        resume=options.on_abort == "resume",
        worker=latest.worker if latest else None,
    )


def _reply(
    gateway: Gateway,
    request: TurnRequest,
    prompt: Prompt,
    sample: Sample,
    message: Message,
    *,
    cut: bool,
    stop_string: str | None,
) -> Reply:
    finish_reason: FinishReason = "tool_calls" if message.tool_calls else "stop"
    return Reply(
        message=message,
        finish_reason="length" if cut and stop_string is None else finish_reason,
        stop_string=stop_string,
        prompt_tokens=prompt.length,
        cached_tokens=sample.finish.cached_tokens,
        completion_tokens=len(sample.ids),
        logprobs=None if request.top_logprobs is None else sample.token_logprobs(gateway.codec),
    )


def _turn(
    request: TurnRequest,
    conversation: Conversation,
    match: Match,
    prompt: Prompt,
    sampling: Sampling,
    sample: Sample,
    reply: Reply,
) -> Turn:
    frame = (conversation.tools.schemas, conversation.template_kwargs)
    ignored = ("seed_ignored",) if request.sampling.seed is not None else ()
    return Turn(
        id=request.id,
        request=match.request,
        parent_id=prompt.parent.id if prompt.parent else None,
        echoed_id=match.turn.id if match.turn else None,
        echo=conversation.messages[match.first_new - 1].digest if match.turn else b"",
        frame=None if prompt.parent else Frame(*map(msgspec.json.encode, frame)),
        messages=prompt.messages,
        drops_last_id=prompt.context.drops_last_id,
        context=pack_ids(prompt.context.ids),
        opening=prompt.context.opening,
        sampled=pack_ids(sample.ids),
        logprobs=pack_logprobs(sample.logprobs),
        reply=replace(reply.message, content=conversation.prefill + reply.message.content),
        finish_reason=reply.finish_reason,
        weight_versions=sample.finish.weight_versions,
        sampling=sampling,
        notes=tuple(dict.fromkeys((*request.notes, *prompt.context.notes, *ignored))),
        worker=sample.finish.worker,
    )


def _report(
    gateway: Gateway, session: SessionCopy, turn: Turn, reply: Reply, sample: Sample, seconds: float
) -> None:
    metrics = gateway.metrics
    metrics.turns.inc()
    metrics.prompt_tokens.inc(reply.prompt_tokens)
    metrics.cached_tokens.inc(reply.cached_tokens)
    metrics.sampled_tokens.inc(reply.completion_tokens)
    metrics.resumed_tokens.inc(sample.finish.resumed_tokens)
    metrics.cut_replies.inc(reply.finish_reason == "length")
    metrics.engine_seconds.observe(sample.seconds)
    metrics.gateway_seconds.observe(seconds - sample.seconds)
    for note in turn.notes:
        metrics.notes.labels(note).inc()
    if fork := explain_fork(session.tree, session.tree.turns[turn.id]):
        metrics.forks.labels(fork.cause).inc()
    log.info(
        "turn",
        session_id=session.id,
        turn_id=turn.id,
        prompt_tokens=reply.prompt_tokens,
        sampled_tokens=reply.completion_tokens,
        finish_reason=reply.finish_reason,
        fork=fork and fork.cause,
        seconds=round(seconds, 4),
    )
