"""The checks that need only the tokenizer and the chat template."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway_service.check.continuations import FIRST_TURN, as_sampled, check_continuations
from gateway_service.check.findings import Finding, Outcome, first_difference
from gateway_service.codec import Codec, Context
from gateway_service.codec.codec import UNREADABLE_CALLS
from gateway_service.codec.replies.detect import TRIALS, meaning
from gateway_service.codec.template import probes
from gateway_service.codec.tokens.tokenizer import PROBES
from gateway_service.core.conversation import Conversation, Message, Tools
from gateway_service.errors import InvalidRequest

REPLIES = [
    probes.THOUGHT,
    probes.ANSWER,
    *TRIALS,
    replace(probes.THOUGHT, content="", tool_calls=(probes.HARD_CALL,)),
    replace(probes.THOUGHT, tool_calls=(probes.HARD_CALL, probes.READ)),
]
OTHER_FORMAT = "--reply-format NAME or --reply-format-file gives another format."


def check_model(codec: Codec, template_kwargs: dict[str, Any] | None = None) -> Iterator[Finding]:
    asked = Conversation(messages=FIRST_TURN, tools=probes.TOOLS, template_kwargs=template_kwargs or {})
    plain = replace(asked, tools=Tools())
    yield from check_continuations(codec, asked)
    checks: dict[str, Callable[[], Outcome]] = {
        "reply format": partial(_reply_format, codec, asked),
        "tools": partial(_tools, codec),
        "system prompt": partial(_system_prompt, codec, plain),
        "earlier reasoning": partial(_earlier_reasoning, codec, plain),
        "stop tokens": partial(_stop_tokens, codec),
        "special tokens": partial(_special_tokens, codec, plain),
        "fast tokenizer": partial(_fast_tokenizer, codec, asked),
    }
    for name, check in checks.items():
        try:
            yield Finding(name, *check())
        except InvalidRequest as error:
            yield Finding(name, "FAIL", f"refused. {error}")


def _reply_format(codec: Codec, asked: Conversation) -> Outcome:
    """Each reply, as the template writes it, must be read back a token at a time."""
    if codec.choice is None:
        return "FAIL", UNREADABLE_CALLS
    for reply in REPLIES:
        if reply.tool_calls and codec.renderer.capabilities.text_hides_calls:
            reply = replace(reply, content="")
        try:
            ids = as_sampled(codec, asked, reply)
        except InvalidRequest:
            continue
        parser = codec.parser(asked, Context([]))
        for token in ids:
            parser.feed([token])
        _, got = parser.finish(cut=False)
        text = codec.decode(ids)
        # Some templates leave out reasoning, or the text beside a call.
        left_out = {part: "" for part in ("reasoning", "content") if getattr(reply, part) not in text}
        if reply.tool_calls and not reply.reasoning and got.reasoning == reply.text:
            # gpt-oss's writes that text as reasoning.
            reply = replace(reply, content="", reasoning=reply.text)
        if _meaning(got) != _meaning(replace(reply, **left_out)):
            return "FAIL", f"{codec.reply_format} reads {text!r} as {_meaning(got)}. {OTHER_FORMAT}"
    detail = codec.reply_format
    if codec.choice.name == "derived":
        detail += f" {msgspec.json.encode(codec.style.format.syntax).decode()}"
    if codec.choice.evidence:
        return "note", f"{detail}, from {codec.choice.evidence}: the template writes no call to prove it"
    if codec.choice.thinking and probes.THOUGHT.reasoning not in codec.style.written(asked, probes.THOUGHT):
        return "note", f"{detail}: the template writes no reasoning to prove its markers"
    return "ok", detail


def _meaning(message: Message) -> dict[str, object]:
    return {
        "reasoning": message.reasoning,
        "text": message.text,
        "calls": [*map(meaning, message.tool_calls)],
    }


def _tools(codec: Codec) -> Outcome:
    capabilities = codec.renderer.capabilities
    if capabilities.tools:
        return "ok", "the template's own"
    calls = "the template's own calls" if capabilities.calls else f"{codec.reply_format} calls"
    return "note", f"in the system prompt, with {calls}"


def _system_prompt(codec: Codec, asked: Conversation) -> Outcome:
    """The trials all have tools, and a request without them may take another way through the template."""
    if probes.SYSTEM.text not in codec.decode(codec.start(asked).ids):
        return "FAIL", "the template drops it from a request without tools"
    return "ok", "shown"


def _earlier_reasoning(codec: Codec, asked: Conversation) -> Outcome:
    if not codec.style.format.has_reasoning:
        return "ok", "none: the template has no reasoning"
    messages = [probes.QUESTION, probes.THOUGHT, probes.FOLLOW_UP]
    if probes.THOUGHT.reasoning in codec.decode(codec.start(replace(asked, messages=messages)).ids):
        return "ok", "kept"
    return "note", 'dropped by the template: history="append" keeps it, "template" forks'


def _stop_tokens(codec: Codec) -> Outcome:
    tokens = " ".join(f"{token}={codec.decode([token])}" for token in codec.stop_ids)
    if codec.endings.text.stop is None and not codec.endings.openers:
        return "FAIL", f"the template ends a reply with no special token, and none of {tokens}"
    return "ok", tokens


def _special_tokens(codec: Codec, asked: Conversation) -> Outcome:
    control = codec.tokenizer.control_ids
    control_ids = set(control.values())

    def written(content: str) -> list[int]:
        context = codec.start(replace(asked, messages=[Message("user", content)]))
        return [token for token in context.ids if token in control_ids]

    expected, got = written("Hello"), written(" ".join(control))
    if expected != got:
        return "FAIL", first_difference(codec, expected, got)
    return "ok", "stay text when a message spells them"


def _fast_tokenizer(codec: Codec, asked: Conversation) -> Outcome:
    if not codec.tokenizer.is_fast:
        return "note", "does not fit this model, so the slow one is used"
    text = codec.renderer.template.source[:4000] + "".join(PROBES) + codec.renderer.render(asked).text
    expected, got = codec.tokenizer.encode_slowly(text), codec.encode(text)
    if expected != got:
        return "FAIL", first_difference(codec, expected, got)
    return "ok", f"agrees with the reference on {len(got):,} tokens"
