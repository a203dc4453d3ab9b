"""The ids that the codec appends after a reply, against a render of the whole conversation."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from msgspec.structs import replace

from gateway_service.check.findings import Finding, first_difference
from gateway_service.codec import Codec, samples
from gateway_service.conversation import Conversation, Message
from gateway_service.errors import InvalidRequest

FIRST_TURN = Conversation(messages=[samples.SYSTEM, samples.QUESTION], tools=samples.TOOLS)
LATER_TURNS = [
    replace(FIRST_TURN, messages=samples.HISTORY),
    replace(FIRST_TURN, messages=samples.HISTORY[:4]),
]


def check_continuations(codec: Codec) -> Iterator[Finding]:
    kinds = [(name, messages, False) for name, messages in samples.CONTINUATIONS.items()]
    for name, messages, cut in [*kinds, ("after a length cut", [samples.ANSWER, samples.FOLLOW_UP], True)]:
        findings = [_check(codec, name, before, messages, cut) for before in [FIRST_TURN, *LATER_TURNS]]
        yield max(findings, key=lambda finding: ["ok", "note", "FAIL"].index(finding.verdict))


def as_sampled(codec: Codec, asked: Conversation, reply: Message, *, cut: bool = False) -> list[int]:
    """The ids of a model that writes the reply just as its template does, opening included."""
    text = codec.style.written(asked, reply)
    if cut:
        text = text[: text.rindex(reply.content) + len(reply.content)]
    ids = codec.tokenizer.encode(text, inside=True)
    return ids[: next((at + 1 for at, token in enumerate(ids) if token in codec.stop_ids), len(ids))]


def _check(codec: Codec, name: str, before: Conversation, messages: list[Message], cut: bool) -> Finding:
    reply = messages[0]
    conversation = replace(before, messages=[*before.messages, *messages])
    ending = codec.endings.call if reply.tool_calls else codec.endings.text
    try:
        whole = codec.start(conversation).ids
        sampled = as_sampled(codec, before, reply, cut=cut)
        if ending.stop is None and ending.boundary is not None and not cut:
            sampled.append(ending.boundary)
        context = codec.extend(
            conversation, len(before.messages) + 1, opening="", sampled=sampled, reply=reply
        )
    except InvalidRequest as error:
        return Finding(name, "note", f"refused. {error}")
    if context is None:
        return Finding(name, "note", "forks: the template cannot be extended here")
    if sampled[-1] == ending.stop and ending.boundary is not None:
        sampled[-1] = ending.boundary
    row = sampled[: -1 if context.drops_last_id else None] + context.ids
    expected, got = _from_last_word(codec, whole, reply), _from_last_word(codec, row, reply)
    if expected != got:
        return Finding(name, "FAIL", first_difference(codec, expected, got))
    return Finding(name, "ok", f"exact, with {', '.join(context.notes)}" if context.notes else "exact")


def _from_last_word(codec: Codec, ids: list[int], reply: Message) -> list[int]:
    """The ids from the one that ends the reply's last word. Before it, a template may rewrite the reply."""
    word = (reply.content or reply.tool_calls[-1].parsed_arguments()["text"]).encode()
    pieces = [codec.token_bytes(token) for token in ids]
    end = b"".join(pieces).rfind(word) + len(word)
    return ids[bisect_left(list(accumulate(map(len, pieces))), end) :]
