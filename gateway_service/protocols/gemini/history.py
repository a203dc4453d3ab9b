"""What spans several contents: a reply that is echoed chunk by chunk, and which call a result answers."""

from collections import Counter, defaultdict, deque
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


def _with_ids(chunks: Sequence[Message]) -> Message:
    """A call gets an id if it has none, or has that of another tool's call."""
    reply = one_reply(chunks)
    names = {call.id: call.name for call in reversed(reply.tool_calls)}
    calls = list(reply.tool_calls)
    for index, call in enumerate(calls):
        if not call.id or names[call.id] != call.name:
            made_up = f"call_{index}"
            while made_up in names:
                made_up += "_"
            calls[index] = replace(call, id=made_up)
    return replace(reply, tool_calls=tuple(calls))


def _paired(exchange: Sequence[Message]) -> list[Message]:
    """The results of a reply. An id counts only among the calls of the tool that the result names."""
    reply, *results = exchange
    names = {call.id: call.name for call in reply.tool_calls}
    unanswered = Counter(call.id for call in reply.tool_calls)
    by_name = []
    for index, result in enumerate(results):
        if unanswered[result.tool_call_id] and result.name in ("", names[result.tool_call_id]):
            unanswered[result.tool_call_id] -= 1
        else:
            by_name.append(index)
    waiting: dict[str, deque[str]] = defaultdict(deque)
    for call_id in unanswered.elements():
        waiting[names[call_id]].append(call_id)
    # One with a foreign id chooses last, since it may answer an earlier reply.
    for index in sorted(by_name, key=lambda index: bool(results[index].tool_call_id)):
        result = results[index]
        calls = waiting[result.name]
        call_id = calls.popleft() if calls else result.tool_call_id or result.name
        results[index] = replace(result, tool_call_id=call_id)
    # A name that only repeats its call's is left out, as in the other protocols.
    return [replace(one, name="") if names.get(one.tool_call_id) == one.name else one for one in results]
