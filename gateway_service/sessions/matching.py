"""Finds the recorded turn that a request goes on from."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from msgspec import Struct
from xxhash import xxh3_128_digest

from gateway_service.core.conversation import Conversation, Message, digest
from gateway_service.sessions.echoes import added_text, is_same, is_tidied, shares_call_ids, unfolded
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Turn


class Match(Struct, frozen=True):
    chain: list[bytes]
    """Item `i` is the digest of all that comes before message `i`, and the last is that of the whole."""
    agent: str | None = None
    turn: Turn | None = None
    first_new: int = 0
    """The index of the first message after the echo of that turn's reply."""
    added: str = ""
    """What the echo has after the text of that reply."""
    passes_stray: bool = False
    """A later reply is echoed too, but no row goes on from it: it has a placeholder among its ids."""


def find_match(tree: Tree, conversation: Conversation, agent: str | None) -> Match:
    """The agent's deepest turn whose request the conversation repeats, and whose reply it then echoes."""
    messages = conversation.messages
    digests = [message.digest for message in messages]
    chain = request_chain(conversation.tools.digest, conversation.template_kwargs, agent, digests)
    passes_stray = False
    for index in reversed(range(len(messages))):
        echo = messages[index]
        if echo.role != "assistant" or not (candidates := tree.by_request.get(chain[index])):
            continue
        turn, added = _echoed(tree, candidates, echo), ""
        if turn is None and (turn := _added_to(candidates, echo)):
            added = added_text(turn, echo)
        if turn and turn.stray_placeholder:
            passes_stray = True
        elif turn:
            return Match(chain, agent, turn, index + 1, added, passes_stray)
    return Match(chain, agent, passes_stray=passes_stray)


def request_chain(
    tools: bytes, template_kwargs: dict[str, Any], agent: str | None, messages: Iterable[bytes]
) -> list[bytes]:
    """`tools` and `messages` are digests."""
    start = tools + digest(template_kwargs) + (agent or "").encode()
    return list(accumulate(messages, next_link, initial=start))


def next_link(link: bytes, message: bytes) -> bytes:
    return xxh3_128_digest(link + message)


def _echoed(tree: Tree, candidates: Sequence[Turn], echo: Message) -> Turn | None:
    for turn in candidates:
        if shares_call_ids(turn.reply, echo):
            # Agents tidy a call as they first echo it. A later change is an edit.
            is_first_form = tree.first_echo.get(turn.id, echo.digest) == echo.digest
            if is_same(turn.reply, echo) or (is_first_form and is_tidied(turn.reply, echo)):
                return turn
            return None

    def has_its_reasoning(turn: Turn) -> bool:
        return turn.reply.reasoning.strip() == unfolded(echo, turn.reply).reasoning.strip()

    alike = [turn for turn in reversed(candidates) if is_same(turn.reply, echo)]
    return max(alike, key=has_its_reasoning, default=None)


def _added_to(candidates: Sequence[Turn], echo: Message) -> Turn | None:
    extended = [turn for turn in reversed(candidates) if added_text(turn, echo)]
    return max(extended, key=lambda turn: len(turn.reply.text.strip()), default=None)
