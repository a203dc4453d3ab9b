"""The ids that the codec appends after a reply, against a render of the whole conversation."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import get_args

from msgspec.structs import replace

from gateway_service.check.findings import Finding, Outcome, Verdict, first_difference
from gateway_service.codec import Codec, Context
from gateway_service.codec.template import images, probes
from gateway_service.core.conversation import Conversation, Message, Tools
from gateway_service.errors import InvalidRequest

FIRST_TURN = [probes.SYSTEM, probes.QUESTION]
HISTORIES = [FIRST_TURN, probes.HISTORY, probes.HISTORY[:4]]

FORKS: Outcome = "note", "forks: the template cannot be extended here"


def check_continuations(codec: Codec, asked: Conversation) -> Iterator[Finding]:
    befores = [replace(asked, messages=messages) for messages in HISTORIES]
    plain = replace(asked, tools=Tools())
    for name, messages in probes.CONTINUATIONS.items():
        tried = [plain, *befores] if name == "user turn" else befores
        yield _worst(name, tried, partial(_continued, codec, messages, False))
    user_turn = probes.CONTINUATIONS["user turn"]
    yield _worst("after a length cut", befores, partial(_continued, codec, user_turn, True))
    yield _worst("cut inside reasoning", befores, partial(_cut_in_reasoning, codec))
    if codec.vision.marker:
        befores += [replace(asked, messages=history) for history in (images.HISTORY, images.HISTORY[:4])]
        for name, messages in images.CONTINUATIONS.items():
            yield _worst(name, befores, partial(_continued, codec, messages, False))
    elif codec.vision.placeholder_ids:
        yield Finding("images", "note", "refused: the template does not write the model's placeholder")


def as_sampled(codec: Codec, asked: Conversation, reply: Message, *, cut: bool = False) -> list[int]:
    """The ids of a model that writes the reply just as its template does, reply prefix included."""
    text = codec.style.written(asked, reply)
    if cut:
        text = text[: text.rindex(reply.text) + len(reply.text)]
    ids = codec.tokenizer.encode(text, inside=True)
    return ids[: next((at + 1 for at, token in enumerate(ids) if token in codec.stop_ids), len(ids))]


def _worst(name: str, befores: list[Conversation], check: Callable[[Conversation], Outcome]) -> Finding:
    findings = []
    for before in befores:
        try:
            findings.append(Finding(name, *check(before)))
        except InvalidRequest as error:
            # An agent can do without tools, but not without a second turn.
            findings.append(Finding(name, "note" if before.tools.schemas else "FAIL", f"refused. {error}"))
    return max(findings, key=lambda finding: get_args(Verdict).index(finding.verdict))


def _continued(codec: Codec, messages: list[Message], cut: bool, before: Conversation) -> Outcome:
    reply = messages[0]
    conversation = replace(before, messages=[*before.messages, *messages])
    ending = codec.endings.call if reply.tool_calls else codec.endings.text
    whole = codec.start(conversation).ids
    sampled = as_sampled(codec, before, reply, cut=cut)
    if ending.stop is None and ending.boundary is not None and not cut and sampled[-1:] != [ending.boundary]:
        sampled.append(ending.boundary)
    context = codec.extend(
        conversation, len(before.messages) + 1, reply_prefix="", sampled=sampled, reply=reply
    )
    if context is None:
        return FORKS
    if sampled[-1] == ending.stop and ending.boundary is not None:
        sampled[-1] = ending.boundary
    row = sampled[: -1 if context.drops_last_id else None] + context.ids
    return _compared(codec, _from_last_word(codec, whole, reply), _from_last_word(codec, row, reply), context)


def _cut_in_reasoning(codec: Codec, before: Conversation) -> Outcome:
    """What is appended must be the rest of a reply that has the reasoning and no text."""
    reply, thinking = probes.THOUGHT, codec.style.format.thinking
    start, shown, rest = codec.style.written(before, reply).partition(reply.reasoning)
    if not shown:
        if thinking is None:
            return "ok", "none: the template has no reasoning"
        start, rest = thinking.open, thinking.close
    conversation = replace(before, messages=[*before.messages, reply, probes.FOLLOW_UP])
    after_text = codec.decode(codec.start(conversation).ids).rpartition(reply.text)[2]
    sampled = codec.tokenizer.encode(start + reply.reasoning, inside=True)
    context = codec.extend(
        conversation, len(before.messages) + 1, reply_prefix="", sampled=sampled, reply=reply
    )
    if context is None:
        return FORKS
    expected = codec.tokenizer.encode(rest.partition(reply.text)[0] + after_text, inside=True)
    return _compared(codec, expected, context.ids, context)


def _compared(codec: Codec, expected: list[int], got: list[int], context: Context) -> Outcome:
    if expected != got:
        return "FAIL", first_difference(codec, expected, got)
    return "ok", f"exact, with {', '.join(context.notes)}" if context.notes else "exact"


def _from_last_word(codec: Codec, ids: list[int], reply: Message) -> list[int]:
    """The ids from the one that ends the reply's last word. Before it, a template may rewrite the reply."""
    word = (reply.text or reply.tool_calls[-1].parsed_arguments()["text"]).encode()
    pieces = [codec.token_bytes(token) for token in ids]
    end = b"".join(pieces).rfind(word) + len(word)
    return ids[bisect_left(list(accumulate(map(len, pieces))), end) :]
