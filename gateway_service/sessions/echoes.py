"""Whether a message is an agent's echo of a reply, in the forms that agents give it."""

import msgspec
from msgspec.structs import replace

from gateway_service.core.conversation import Message, digest
from gateway_service.sessions.turns import Turn

THINK, END_THINK = "<think>", "</think>"


def is_same(reply: Message, echo: Message) -> bool:
    return reply.text.strip() == unfolded(echo, reply).text.strip() and _calls(reply) == _calls(echo)


def shares_call_ids(reply: Message, echo: Message) -> bool:
    return bool(echo.tool_calls) and _call_ids(reply) == _call_ids(echo)


def is_tidied(reply: Message, echo: Message) -> bool:
    """Beside a rewritten call, the text must be the reply's or be left out."""
    return unfolded(echo, reply).text.split() in ([], reply.text.split())


def added_text(turn: Turn, echo: Message) -> str:
    """What an echo appends to a reply that was broken off. Empty for any other message."""
    reply = turn.reply
    if reply.tool_calls or echo.tool_calls or (turn.stop_string is None and turn.finish_reason != "length"):
        return ""
    text, words = unfolded(echo, reply).text.strip(), reply.text.strip()
    if not text.startswith(words):
        return ""
    added = text.removeprefix(words)
    # The space at the reply's end is among the sampled ids.
    for space in reply.text.removeprefix(reply.text.rstrip()):
        added = added.removeprefix(space)
    return added


def unfolded(echo: Message, reply: Message) -> Message:
    """The echo, with reasoning that the agent has put before its text taken out again."""
    text = echo.text.lstrip()
    if not text.startswith(THINK) or text.rstrip() == reply.text.strip():
        return echo
    block, own = text.removeprefix(THINK).lstrip(), reply.reasoning.strip()
    # The reasoning may itself spell the closing tag.
    known = own if block.startswith(own) else ""
    rest, closed, after = block.removeprefix(known).partition(END_THINK)
    # Anything else in such a block is the agent's own text, which the model has to see.
    if rest.strip() and not (own and closed):
        return echo
    return replace(echo, content=after, reasoning=known + rest)


def _call_ids(message: Message) -> list[str]:
    return sorted(call.id for call in message.tool_calls)


def _number(text: str) -> int | float:
    """JavaScript echoes 2.0 as 2, and protobuf 2 as 2.0."""
    number = float(text)
    return int(number) if number.is_integer() else number


_read_alike = msgspec.json.Decoder(float_hook=_number).decode


def _calls(message: Message) -> list[bytes]:
    calls = (msgspec.json.encode((call.name, call.parsed_arguments())) for call in message.tool_calls)
    # Digests, since Python takes `true` and `1` for equal.
    return [digest(_read_alike(call)) for call in calls]
