"""What spans several contents: a reply that is echoed chunk by chunk, and which call a result answers."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec.structs import replace

from gateway_service.core.conversation import Message
from gateway_service.protocols.content import one_reply
from gateway_service.protocols.reader import Reader

_NO_REPLY = Message("assistant")


def to_messages(pieces: Iterable[Message], reader: Reader) -> list[Message]:
    messages: list[Message] = []
    reply = _NO_REPLY
    for is_reply, group in groupby(pieces, lambda piece: piece.role == "assistant"):
        run = list(group)
        if is_reply:
            reply = reader.joined(run, _with_ids)
            messages.append(reply)
        elif results := [piece for piece in run if piece.role == "tool"]:
            paired = iter(reader.joined([reply, *results], _paired))
            messages += (next(paired) if piece.role == "tool" else piece for piece in run)
        else:
            messages += run
    return messages


def _made_up_id(index: int) -> str:
    return f"call_{index}"


def _with_ids(chunks: Sequence[Message]) -> Message:
    reply = one_reply(chunks)
    calls = (replace(call, id=call.id or _made_up_id(index)) for index, call in enumerate(reply.tool_calls))
    return replace(reply, tool_calls=tuple(calls))


def _paired(exchange: Sequence[Message]) -> list[Message]:
    """The results of a reply. Where a result or its call has no id, a tool's results answer in turn."""
    reply, *results = exchange
    names = {call.id: call.name for call in reply.tool_calls}
    made_up = {_made_up_id(index) for index in range(len(reply.tool_calls))}
    answered = {result.tool_call_id for result in results}
    waiting: dict[str, deque[str]] = defaultdict(deque)
    for call in reply.tool_calls:
        if call.id not in answered:
            waiting[call.name].append(call.id)

    def pair(result: Message) -> Message:
        call_id, calls = result.tool_call_id, waiting[result.name]
        if calls and call_id not in names and (not call_id or calls[0] in made_up):
            call_id = calls.popleft()
        # A name that only repeats its call's is left out, as in the other protocols.
        name = "" if names.get(call_id) == result.name else result.name
        return replace(result, tool_call_id=call_id or result.name, name=name)

    return list(map(pair, results))
