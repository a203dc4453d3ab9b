"""From a conversation to the ids that the engine is given, rendering only what is new."""

from collections.abc import Sequence

from msgspec import Struct

from gateway_service.codec import Codec, Context
from gateway_service.conversation import Conversation, Message
from gateway_service.gateway import Gateway
from gateway_service.replica import SessionCopy
from gateway_service.sessions.matching import Match
from gateway_service.sessions.turns import Turn, unpack_ids

LARGE_TEXT_CHARS = 32_000
MANY_MESSAGES = 64


class Prompt(Struct, frozen=True):
    parent: Turn | None
    messages: Sequence[Message]
    """Those that follow the parent's reply."""
    context: Context
    json_parts: list[bytes]
    length: int


async def build_prompt(
    gateway: Gateway, session: SessionCopy, conversation: Conversation, match: Match
) -> Prompt:
    codec, tree = gateway.codec, session.tree
    if match.turn and session.header.options.history == "template":
        path = tree.path(match.turn)
        parent, first_new, context = await gateway.compute(
            lambda: _rendered_afresh(codec, conversation, path), large=_is_large(conversation.messages)
        )
    else:
        parent, first_new, context = await gateway.compute(
            lambda: _appended(codec, conversation, match),
            large=_is_large(conversation.messages[match.first_new :]),
        )
    json_parts, length = tree.prompt(parent, context.ids, context.drops_last_id)
    return Prompt(parent, conversation.messages[first_new:], context, json_parts, length)


def _appended(codec: Codec, conversation: Conversation, match: Match) -> tuple[Turn | None, int, Context]:
    if parent := match.turn:
        sampled = unpack_ids(parent.sampled)
        context = codec.extend(
            conversation, match.first_new, opening=parent.opening, sampled=sampled, reply=parent.reply
        )
        if context is not None:
            return parent, match.first_new, context
    return None, 0, codec.start(conversation)


def _rendered_afresh(
    codec: Codec, conversation: Conversation, path: list[Turn]
) -> tuple[Turn | None, int, Context]:
    kept, context = codec.follow(conversation, [unpack_ids(turn.context + turn.sampled) for turn in path])
    return path[kept - 1] if kept else None, sum(len(turn.messages) + 1 for turn in path[:kept]), context


def _is_large(messages: Sequence[Message]) -> bool:
    if len(messages) > MANY_MESSAGES:
        return True
    texts = (
        text
        for m in messages
        for text in (m.content, m.reasoning, *(call.arguments for call in m.tool_calls))
    )
    return sum(map(len, texts)) > LARGE_TEXT_CHARS
