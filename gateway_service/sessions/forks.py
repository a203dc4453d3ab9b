"""Says why a turn began a new row."""

from bisect import bisect_left
from collections.abc import Sequence

import msgspec

from client_sdk.records import Fork, ForkCause
from gateway_service.core.conversation import Image, Message
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Turn

EXCERPT_CHARS = 600
COMPARED_SIBLINGS = 16


def explain_fork(tree: Tree, turn: Turn) -> Fork | None:
    """`None` for a turn that simply continues a row, or begins the session's first."""
    if turn.echoed_id != turn.parent_id:
        assert turn.echoed_id
        return Fork("template", turn.echoed_id)
    siblings = tree.children[turn.parent_id]
    if siblings[0].id == turn.id:
        return None
    position = next(index for index in reversed(range(len(siblings))) if siblings[index].id == turn.id)
    earlier = reversed(siblings[max(0, position - COMPARED_SIBLINGS) : position])
    other = max(
        earlier,
        key=lambda other: (
            other.request == turn.request,
            other.agent == turn.agent,
            other.added == turn.added,
            _shared(other, turn),
        ),
    )
    return _difference(tree, other, turn)


def _difference(tree: Tree, other: Turn, turn: Turn) -> Fork:
    if other.request == turn.request:
        return Fork("repeat", other.id)
    if other.agent != turn.agent:
        return Fork("agent", other.id, None, other.agent or "", turn.agent or "")
    offset = sum(len(ancestor.messages) + 1 for ancestor in tree.path(turn)[:-1])
    if turn.parent_id and other.added != turn.added:
        return Fork("reply", other.id, offset - 1, *_excerpts(other.added, turn.added))
    index = _shared(other, turn)
    before, after = [*other.messages, other.reply][index : index + 1], turn.messages[index : index + 1]
    # Another system prompt is another agent, which says more than that its tools differ too.
    other_agent = turn.frame and index == 0 and any(message.role == "system" for message in (*before, *after))
    if turn.frame and other.frame and not other_agent:
        if turn.frame.tools != other.frame.tools:
            return _setting("tools", other, other.frame.tools, turn.frame.tools)
        if turn.frame.template_kwargs != other.frame.template_kwargs:
            return _setting("template_kwargs", other, other.frame.template_kwargs, turn.frame.template_kwargs)
    cause: ForkCause = "message"
    if other_agent:
        cause = "system_prompt"
    elif index == len(other.messages):
        cause = "reply"
    return Fork(cause, other.id, offset + index, *_excerpts(_spelled(before), _spelled(after)))


def _shared(other: Turn, turn: Turn) -> int:
    """How many of their new messages the two have in common."""
    pairs = list(zip(other.messages, turn.messages, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a.digest != b.digest), len(pairs))


def _setting(cause: ForkCause, other: Turn, before: bytes, after: bytes) -> Fork:
    texts = (msgspec.json.format(value).decode() for value in (before, after))
    return Fork(cause, other.id, None, *_excerpts(*texts))


def _spelled(messages: Sequence[Message]) -> str:
    lines = []
    for message in messages:
        speaker = " ".join(filter(None, (message.role, message.name, message.tool_call_id)))
        lines.append(f"{speaker}: {message.text_with(_named)}")
        lines += [f"{call.id}: {call.name}({call.arguments})" for call in message.tool_calls]
    return "\n".join(lines)


def _named(image: Image) -> str:
    return f"[image {image.digest[:12]}]"


def _excerpts(before: str, after: str) -> tuple[str, str]:
    """The same stretch of both, around their first difference."""
    lengths = range(1, min(len(before), len(after)) + 1)
    common = bisect_left(lengths, True, key=lambda length: before[:length] != after[:length])
    start = max(0, common - EXCERPT_CHARS // 3)
    end = start + EXCERPT_CHARS

    def excerpt(text: str) -> str:
        return "…" * (start > 0) + text[start:end] + "…" * (len(text) > end)

    return excerpt(before), excerpt(after)
