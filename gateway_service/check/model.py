"""The checks that need only the tokenizer and the chat template."""

from collections.abc import Iterator

from msgspec.structs import replace

from gateway_service.check.continuations import FIRST_TURN, as_sampled, check_continuations
from gateway_service.check.findings import Finding, first_difference
from gateway_service.codec import Codec, Context, samples
from gateway_service.codec.replies.choice import meaning
from gateway_service.codec.tokenizer import PROBES
from gateway_service.conversation import Conversation, Message
from gateway_service.errors import InvalidRequest

REPLIES = [
    samples.THOUGHT,
    samples.calling(samples.HARD_CALL),
    replace(samples.THOUGHT, content="", tool_calls=(samples.HARD_CALL,)),
    replace(samples.THOUGHT, tool_calls=(samples.HARD_CALL, samples.READ)),
]


def check_model(codec: Codec) -> Iterator[Finding]:
    yield from check_continuations(codec)
    for check in _reply_format, _tools, _earlier_reasoning, _stop_tokens, _special_tokens, _fast_tokenizer:
        yield check(codec)


def _reply_format(codec: Codec) -> Finding:
    """Each reply, as the template writes it, must be read back a token at a time."""
    for reply in REPLIES:
        try:
            ids = as_sampled(codec, FIRST_TURN, reply)
        except InvalidRequest:
            continue
        parser = codec.parser(FIRST_TURN, Context([]))
        for token in ids:
            parser.feed([token])
        got, text = parser.finish(cut=False)[1], codec.decode(ids)
        # Some templates leave out reasoning, or the text beside a call.
        shown = {
            part: getattr(reply, part) * (getattr(reply, part) in text) for part in ("reasoning", "content")
        }
        if _meaning(got) != _meaning(replace(reply, **shown)):
            return Finding("reply format", "FAIL", f"{codec.reply_format} reads {text!r} as {_meaning(got)}")
    return Finding("reply format", "ok", codec.reply_format)


def _meaning(message: Message) -> tuple[object, ...]:
    return message.reasoning, message.content, list(map(meaning, message.tool_calls))


def _tools(codec: Codec) -> Finding:
    dialect = codec.renderer.dialect
    if dialect.tools:
        return Finding("tools", "ok", "the template's own")
    calls = "the template's own calls" if dialect.calls else "Hermes-style calls"
    return Finding("tools", "note", f"in the system prompt, with {calls}")


def _earlier_reasoning(codec: Codec) -> Finding:
    name = "earlier reasoning"
    if not codec.style.format.has_reasoning:
        return Finding(name, "ok", "none: the template has no reasoning")
    messages = [samples.QUESTION, samples.THOUGHT, samples.FOLLOW_UP]
    if samples.THOUGHT.reasoning in codec.decode(codec.start(Conversation(messages=messages)).ids):
        return Finding(name, "ok", "kept")
    return Finding(name, "note", 'dropped by the template: history="append" keeps it, "template" forks')


def _stop_tokens(codec: Codec) -> Finding:
    tokens = " ".join(f"{token}={codec.decode([token])}" for token in codec.stop_ids)
    if codec.endings.text.stop is None and not codec.endings.openers:
        return Finding(
            "stop tokens", "FAIL", f"the template ends a reply with no special token, and none of {tokens}"
        )
    return Finding("stop tokens", "ok", tokens)


def _special_tokens(codec: Codec) -> Finding:
    control = codec.tokenizer.control_ids
    control_ids = set(control.values())

    def written(content: str) -> list[int]:
        context = codec.start(Conversation(messages=[Message("user", content)]))
        return [token for token in context.ids if token in control_ids]

    expected, got = written("Hello"), written(" ".join(control))
    if expected != got:
        return Finding("special tokens", "FAIL", first_difference(codec, expected, got))
    return Finding("special tokens", "ok", "stay text when a message spells them")


def _fast_tokenizer(codec: Codec) -> Finding:
    if not codec.tokenizer.is_fast:
        return Finding("fast tokenizer", "note", "does not fit this model, so the slow one is used")
    text = codec.renderer.template.source[:4000] + "".join(PROBES) + codec.renderer.render(FIRST_TURN).text
    expected, got = codec.tokenizer.encode_slowly(text), codec.encode(text)
    if expected != got:
        return Finding("fast tokenizer", "FAIL", first_difference(codec, expected, got))
    return Finding("fast tokenizer", "ok", f"agrees with the reference on {len(got):,} tokens")
