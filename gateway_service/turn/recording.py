"""What is kept of a turn: its record in the session, its metrics and its line in the log."""

import time

import msgspec
import structlog
from msgspec.structs import replace

from client_sdk.columns import LOGPROBS, SAMPLING_MASK
from gateway_service.core.conversation import Reply, TurnRequest
from gateway_service.core.notes import Note
from gateway_service.runtime.replica import SessionCopy
from gateway_service.runtime.telemetry import Metrics
from gateway_service.sessions.turns import Frame, Turn
from gateway_service.turn.prompts import Prompt
from gateway_service.turn.sampler import Completion

log = structlog.get_logger()


def as_turn(
    request: TurnRequest, prompt: Prompt, completion: Completion, reply: Reply, began_at: float
) -> Turn:
    conversation, match, context = prompt.conversation, prompt.match, prompt.context
    frame = (conversation.tools.schemas, conversation.template_kwargs)
    notes = [*request.notes, *context.notes]
    if request.sampling.seed is not None:
        notes.append(Note.SEED_IGNORED)
    if match.passes_stray:
        notes.append(Note.STRAY_PLACEHOLDER_AS_TEXT)
    if reply.malformed:
        notes.append(Note.MALFORMED_CALL)
    if completion.finish.experts_recomputed:
        notes.append(Note.EXPERTS_RECOMPUTED)
    if completion.finish.waited:
        notes.append(Note.WAITED_FOR_ENGINE)
    sampled, columns = completion.tokens.pack()
    logprobs = columns.pop(LOGPROBS.name)
    return Turn(
        id=request.id,
        request=match.chain[-1],
        links=b"".join(match.chain[1:][-len(prompt.messages) - 1 : -1]),
        agent=match.agent,
        parent_id=prompt.parent.id if prompt.parent else None,
        echoed_id=match.turn.id if match.turn else None,
        echo=conversation.messages[match.first_new - 1].digest if match.turn else b"",
        added=match.added,
        frame=None if prompt.parent else Frame(*map(msgspec.json.encode, frame)),
        messages=prompt.messages,
        drops_last_id=context.drops_last_id,
        context=prompt.context_ids,
        reply_prefix=context.reply_prefix,
        sampled=sampled,
        logprobs=logprobs,
        columns=columns,
        images=prompt.images.spans,
        stray_placeholder=completion.stray_placeholder,
        experts=completion.experts,
        blob_bytes=len(columns.get(SAMPLING_MASK.name, b"")),
        reply=replace(reply.message, content=conversation.prefill + reply.message.text),
        finish_reason=reply.finish_reason,
        weight_versions=completion.finish.weight_versions,
        sampling=completion.sampling,
        adapter=completion.adapter,
        notes=tuple(dict.fromkeys(notes)),
        worker=completion.finish.worker,
        stop_string=reply.stop_string,
        gets_receipt=True,
        began_at=began_at,
        seconds=round(max(0.0, time.time() - began_at), 6),
        cached_tokens=reply.cached_tokens,
    )


def report(
    metrics: Metrics, session: SessionCopy, turn: Turn, completion: Completion, reply: Reply, seconds: float
) -> None:
    metrics.turns.inc()
    metrics.prompt_tokens.inc(reply.prompt_tokens)
    metrics.cached_tokens.inc(reply.cached_tokens)
    metrics.sampled_tokens.inc(reply.completion_tokens)
    metrics.engine_seconds.observe(completion.seconds)
    metrics.gateway_seconds.observe(seconds - completion.seconds)
    if completion.finish.resumed_tokens:
        metrics.resumed_tokens.inc(completion.finish.resumed_tokens)
    if reply.finish_reason == "length":
        metrics.cut_replies.inc()
    if reply.malformed:
        metrics.parse_failures.inc()
    for note in turn.notes:
        metrics.notes.labels(note).inc()
    # The copy lacks a stored turn only if the store failed just after it took that.
    fork = session.forks.explain(turn) if turn.id in session.tree.turns else None
    if fork:
        metrics.forks.labels(fork.cause).inc()
    log.info(
        "turn",
        session_id=session.id,
        turn_id=turn.id,
        episode=session.episode,
        agent=turn.agent,
        prompt_tokens=reply.prompt_tokens,
        sampled_tokens=reply.completion_tokens,
        finish_reason=reply.finish_reason,
        engine=turn.worker,
        weight_versions=[span.version for span in turn.weight_versions],
        fork=fork and fork.cause,
        seconds=round(seconds, 4),
    )
