"""Finds the recorded turn that a request goes on from."""

from collections.abc import Sequence

from msgspec import Struct
from xxhash import xxh3_128_digest

from gateway_service.core.conversation import Conversation, Message, digest
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Turn


class Match(Struct, frozen=True):
    chain: list[bytes]
    """Item `i` is the digest of all that comes before message `i`, and the last is that of the whole."""
    turn: Turn | None = None
    first_new: int = 0
    """The index of the first message after the echo of that turn's reply."""


def find_match(tree: Tree, conversation: Conversation) -> Match:
    """The deepest turn whose request the conversation repeats, and whose reply it then echoes."""
    messages = conversation.messages
    chain = _chain(conversation)
    for index in reversed(range(len(messages))):
        if messages[index].role != "assistant":
            continue
        if turn := _echoed(tree, tree.by_request.get(chain[index], ()), messages[index]):
            return Match(chain, turn, index + 1)
    return Match(chain)


def _chain(conversation: Conversation) -> list[bytes]:
    links = [conversation.tools.digest + digest(conversation.template_kwargs)]
    for message in conversation.messages:
        links.append(xxh3_128_digest(links[-1] + message.digest))
    return links


def _echoed(tree: Tree, candidates: Sequence[Turn], echo: Message) -> Turn | None:
    if echo.tool_calls:
        ids = _call_ids(echo)
        for turn in candidates:
            if _call_ids(turn.reply) == ids:
                return turn if _forgiven(tree, turn, echo) or _same(turn.reply, echo) else None
    alike = [turn for turn in reversed(candidates) if _same(turn.reply, echo)]
    return max(alike, key=lambda turn: turn.reply.reasoning.strip() == echo.reasoning.strip(), default=None)


def _forgiven(tree: Tree, turn: Turn, echo: Message) -> bool:
    """Agents tidy a call as they first echo it. Other text, or a later change, is an edit."""
    same_text = echo.text.split() in ([], turn.reply.text.split())
    return same_text and tree.first_echo.get(turn.id, echo.digest) == echo.digest


def _same(reply: Message, echo: Message) -> bool:
    return reply.text.strip() == echo.text.strip() and _calls(reply) == _calls(echo)


def _call_ids(message: Message) -> list[str]:
    return sorted(call.id for call in message.tool_calls)


def _calls(message: Message) -> list[bytes]:
    # Digests, since Python takes `true` and `1` for equal.
    return [digest((call.name, call.parsed_arguments())) for call in message.tool_calls]
