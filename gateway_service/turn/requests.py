"""Reads a request, and places it in its session."""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from gateway_service.conversation import Conversation, TurnRequest
from gateway_service.gateway import LARGE_BODY_BYTES, Gateway
from gateway_service.protocols.reader import Reader
from gateway_service.replica import SessionCopy
from gateway_service.sessions.matching import Match, find_match
from gateway_service.turn.prompts import prompt_limit

T = TypeVar("T")


async def decode_request(
    gateway: Gateway, session: SessionCopy, decode: Callable[[bytes, Reader], T], body: bytes
) -> T:
    await gateway.engines.learn_context_length()
    limit = prompt_limit(gateway.context_length, session.header.options)
    reader = Reader(session.seen, replace_images=gateway.settings.replace_images, prompt_limit=limit)
    try:
        return await gateway.compute(lambda: reader.read(body, decode), large=len(body) > LARGE_BODY_BYTES)
    finally:
        session.note_seen(reader.new_bytes)


async def find_parent(
    gateway: Gateway, session: SessionCopy, request: TurnRequest, body: bytes
) -> tuple[Conversation, Match]:
    """The conversation under the session's own options, and the turn that it goes on from."""
    header, sent = session.header, request.conversation
    template_kwargs = sent.template_kwargs | header.options.template_kwargs
    conversation = replace(sent, template_kwargs=template_kwargs, date=header.created_at)
    large = len(body) > LARGE_BODY_BYTES
    return conversation, await gateway.compute(lambda: find_match(session.tree, conversation), large=large)
