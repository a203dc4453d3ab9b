"""A session's life: created, used by its agent, closed. Nothing here knows of HTTP."""

import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from client_sdk.records import (
    SessionOptions,
    SessionPage,
    SessionSummary,
    Status,
)
from gateway_service.core.conversation import Conversation, Message, check_logit_bias
from gateway_service.core.decoding import limit_depth
from gateway_service.errors import Conflict, SessionClosed, UnknownSession, WrongKey
from gateway_service.runtime.attempts import Claim
from gateway_service.runtime.gateway import Gateway
from gateway_service.runtime.listing import page_of_ids
from gateway_service.runtime.recording import check_recording
from gateway_service.runtime.replica import SessionCopy
from gateway_service.sessions.turns import Header, decode_header, encode_header, format_for

KEY_PREFIX = "rg-"


async def create(gateway: Gateway, options: SessionOptions) -> tuple[str, str]:
    """The session's id and its agent's key."""
    _check_options(gateway, options)
    routing = await check_recording(gateway, options)
    session_id = options.session_id or secrets.token_hex(16)
    header = Header(
        format=format_for(options),
        api_key=f"{KEY_PREFIX}{session_id}.{secrets.token_hex(16)}",
        created_at=time.time(),
        model=gateway.model,
        fingerprint=gateway.codec.fingerprint,
        tokenizer_id=gateway.codec.tokenizer_id,
        options=options,
        routing=routing,
        takes_revisions=options.history == "template",
    )
    if await gateway.store.create(session_id, header.api_key, encode_header(header), options.ttl_seconds):
        gateway.metrics.sessions.labels("created").inc()
        return session_id, header.api_key
    counts = await gateway.store.counts(session_id)
    header = decode_header(counts.header)
    if counts.turns or counts.status != "active" or header.options != options:
        raise Conflict(f"Session {session_id} exists, and is used or has other options. Choose another id.")
    return session_id, header.api_key


def _check_options(gateway: Gateway, options: SessionOptions) -> None:
    """The trainer hears of its mistake now, not the agent at its first turn."""
    limit_depth(options.metadata, "metadata")
    limit_depth(options.template_kwargs, "template_kwargs")
    check_logit_bias(options.sampling, gateway.codec.vocab_size)
    for agent in (options.agents or {}).values():
        check_logit_bias(agent.sampling, gateway.codec.vocab_size)
    if options.template_kwargs:
        gateway.codec.start(
            Conversation(messages=[Message("user", "Hi")], template_kwargs=options.template_kwargs)
        )


def claim_of(gateway: Gateway, session_id: str | None, keys: Sequence[str]) -> Claim:
    """With no `session_id`, the key names the session."""
    must_prove = session_id is None or gateway.settings.admin_key is not None
    named = (key.removeprefix(KEY_PREFIX).rpartition(".")[0] for key in keys if key.startswith(KEY_PREFIX))
    session_id = session_id or next(named, "")
    if not session_id or (must_prove and not keys):
        raise WrongKey
    return Claim(session_id, tuple(keys) if must_prove else None)


async def open_for_agent(gateway: Gateway, claim: Claim) -> SessionCopy:
    def admit(header: Header, status: Status) -> None:
        if status != "active":
            raise SessionClosed(status)
        if header.fingerprint != gateway.codec.fingerprint:
            raise Conflict(
                "The session was made with another tokenizer or chat template than this replica has."
            )

    return await gateway.sessions.open(claim.session_id, admit, claim.keys)


async def abort(gateway: Gateway, session_id: str) -> None:
    await close(gateway, session_id, "aborted")
    gateway.watch.call_off(session_id, partial(SessionClosed, "aborted"))
    gateway.sessions.forget(session_id)


async def close(gateway: Gateway, session_id: str, status: Status) -> bool:
    """Whether this call was the one to close it."""
    before = await gateway.store.close(session_id, status)
    if before == "active":
        gateway.metrics.sessions.labels(status).inc()
    elif before != status:
        raise SessionClosed(before)
    return before == "active"


async def delete(gateway: Gateway, session_id: str) -> None:
    await gateway.store.delete(session_id)
    gateway.watch.call_off(session_id, UnknownSession)
    gateway.sessions.forget(session_id)


async def summary(gateway: Gateway, session_id: str) -> SessionSummary:
    counts = await gateway.store.counts(session_id)
    header = decode_header(counts.header)
    return SessionSummary(
        session_id=session_id,
        status=counts.status,
        created_at=header.created_at,
        turns=counts.turns,
        context_tokens=counts.context_tokens,
        sampled_tokens=counts.sampled_tokens,
        forks=counts.forks,
        metadata=header.options.metadata,
        vocabulary_id=header.tokenizer_id or header.fingerprint,
        incident_records=counts.incidents,
    )


async def page(gateway: Gateway, cursor: str, limit: int) -> SessionPage:
    """Sessions in the order of their ids."""
    ids, next_cursor = await page_of_ids(gateway.store, cursor, limit)
    sessions: list[SessionSummary] = []
    # One at a time, so that a long list never takes the store's connections from the agents.
    for session_id in ids:
        with suppress(UnknownSession):
            sessions.append(await summary(gateway, session_id))
    return SessionPage(sessions, next_cursor)
