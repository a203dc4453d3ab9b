"""From a conversation to the ids that the engine is given, rendering only what is new."""

from collections.abc import Sequence

from msgspec import Struct

from client_sdk.records import SessionOptions
from gateway_service.codec import Codec, Context
from gateway_service.conversation import Conversation, Message
from gateway_service.errors import ContextOverflow
from gateway_service.gateway import Gateway
from gateway_service.replica import SessionCopy
from gateway_service.sessions.matching import Match
from gateway_service.sessions.turns import Turn, unpack_ids

LARGE_TEXT_CHARS = 32_000
MANY_MESSAGES = 64
SLICE_CHARS = 100_000
# Some versions of SGLang refuse a prompt that comes closer than this to their context length.
PROMPT_MARGIN = 7


class Prompt(Struct, frozen=True):
    conversation: Conversation
    match: Match
    parent: Turn | None
    messages: Sequence[Message]
    """Those that follow the parent's reply."""
    context: Context
    json_parts: list[bytes]
    length: int


async def build_prompt(
    gateway: Gateway, session: SessionCopy, conversation: Conversation, match: Match
) -> Prompt:
    codec, tree, options = gateway.codec, session.tree, session.header.options
    path = tree.path(match.turn) if match.turn and options.history == "template" else None
    rendered = conversation.messages[0 if path else match.first_new :]

    def render() -> tuple[Turn | None, int, Context]:
        _refuse_hopeless(codec, rendered, prompt_limit(gateway.context_length, options))
        return _rendered_afresh(codec, conversation, path) if path else _appended(codec, conversation, match)

    parent, first_new, context = await gateway.compute(render, large=_is_large(conversation, rendered, match))
    json_parts, length = tree.prompt(parent, context.ids, context.drops_last_id)
    return Prompt(conversation, match, parent, conversation.messages[first_new:], context, json_parts, length)


def prompt_limit(context_length: int, options: SessionOptions) -> int:
    return min(context_length - PROMPT_MARGIN, (options.max_context_tokens or context_length) - 1)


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


def _refuse_hopeless(codec: Codec, messages: Sequence[Message], limit: int) -> None:
    """Text of more than twice the limit is not tokenized to its end, so its length is an estimate."""
    texts = [text for message in messages for text in _texts(message)]
    if (total := sum(map(len, texts))) < max(SLICE_CHARS, 8 * limit):
        return
    chars = tokens = 0
    for piece in (text[at : at + SLICE_CHARS] for text in texts for at in range(0, len(text), SLICE_CHARS)):
        chars, tokens = chars + len(piece), tokens + len(codec.encode(piece))
        if tokens > 2 * limit:
            raise ContextOverflow(tokens * total // chars, limit)


def _is_large(conversation: Conversation, rendered: Sequence[Message], match: Match) -> bool:
    if len(rendered) > MANY_MESSAGES or (match.turn is None and conversation.tools.size > LARGE_TEXT_CHARS):
        return True
    return sum(len(text) for m in rendered for text in (m.reasoning, *_texts(m))) > LARGE_TEXT_CHARS


def _texts(message: Message) -> list[str]:
    """What every template shows of a message."""
    return [message.content, *(call.arguments for call in message.tool_calls)]
