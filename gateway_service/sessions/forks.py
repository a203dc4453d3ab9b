"""Says why a turn began a new row: how it first differs from the nearest earlier conversation."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import msgspec
import structlog

from client_sdk.records import Fork, ForkCause
from gateway_service.core.conversation import Image, Message, digest
from gateway_service.sessions.alignment import moved, rejoining
from gateway_service.sessions.echoes import is_same
from gateway_service.sessions.excerpts import are_alike, excerpts, shortened
from gateway_service.sessions.histories import Histories, Rival, Step, messages_of
from gateway_service.sessions.tree import Tree
from gateway_service.sessions.turns import Turn
from gateway_service.sessions.windows import Slide, find_slide

log = structlog.get_logger()


class Edit(NamedTuple):
    """What became of some messages of the earlier conversation."""

    change: str
    old: Sequence[Message]
    new: Sequence[Message]


class Forks:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._histories = Histories(tree)

    @property
    def size(self) -> int:
        """The bytes of its index, which is empty until a turn forks."""
        return self._histories.size

    def explain(self, turn: Turn) -> Fork | None:
        """`None` for a turn that simply continues a row, or begins the session's first."""
        first = self._tree.children[turn.parent_id][0]
        if turn.echoed_id == turn.parent_id and first.id == turn.id:
            return None
        try:
            return self._explained(self._histories.step(turn))
        except Exception:
            # No token rests on an explanation, so it is not worth a turn or an episode.
            log.exception("fork_unexplained", turn_id=turn.id)
            return Fork("message", turn.echoed_id or first.id)

    def _explained(self, step: Step) -> Fork:
        same = self._histories.repeated(step)
        if slide := find_slide(self._histories, step, same):
            return _of_slide(slide, step)
        if same:
            return Fork("repeat", same.turn.id)
        if rival := self._histories.nearest(step):
            return self._difference(rival, step)
        # The agent only appended to its history.
        assert step.before
        return Fork("template", step.before.turn.id)

    def _difference(self, rival: Rival, step: Step) -> Fork:
        first, turn, other = rival.steps[0], step.turn, rival.steps[0].turn
        if other.agent != turn.agent:
            return Fork("agent", other.id, None, other.agent or "", turn.agent or "")
        if other.added != turn.added:
            texts = excerpts(other.added, turn.added)
            return Fork("reply", other.id, step.offset - 1, *texts, change="extended")
        index = _kept_messages(first, step, self._histories.echoes(first, step))
        edit = _edit(rival, step, index)
        is_reply = edit.change == "edited" and self._histories.is_reply(rival.keys[index], step)
        if _is_new(rival, step, edit, index, is_reply=is_reply):
            return _new_conversation(first, step, index)
        # Another system prompt is another agent, which says more than that its tools differ too.
        if _is_in_system_prompt(step, index, edit):
            return _of_messages("system_prompt", rival.steps, index, edit)
        if setting := _other_setting(first, step):
            return setting
        if edit.change:
            return _of_messages("reply" if is_reply else "message", rival.steps, step.offset + index, edit)
        if other.stray_placeholder:
            return Fork("reply", other.id, first.end - 1, change="stray_placeholder")
        # All that is left to differ is the form in which the two sent back the reply before them.
        return Fork("reply", other.id, step.offset - 1 if step.before else None, change="reformatted")


def _kept_messages(other: Step, step: Step, echoes: list[bytes]) -> int:
    """How many of the other's messages, and then its reply, the request begins with."""
    pairs = list(zip(other.messages, step.messages, strict=False))
    kept = next((index for index, (a, b) in enumerate(pairs) if a.digest != b.digest), len(pairs))
    if kept == len(other.messages) < len(step.messages):
        reply, echo = other.turn.reply, step.messages[kept]
        is_unedited = is_same(reply, echo) or echo.digest in echoes
        return kept + (echo.role == "assistant" and is_unedited)
    return kept


def _edit(rival: Rival, step: Step, index: int) -> Edit:
    """The difference that begins at `index`. Its `change` is empty if the messages are not what differs."""
    first = rival.steps[0]
    if index == len(first.keys) or index == len(first.messages) == len(step.messages):
        return Edit("", (), ())
    old, new = messages_of(rival.steps)[index:], step.messages[index:]
    old_keys, new_keys = rival.keys[index:], step.keys[index:-1]
    if not new:
        return Edit("dropped", old[:-1], ())
    place = rejoining(old_keys, new_keys)
    if place == (0, 0) or (old[0].role == new[0].role == "system" and old_keys[0] not in new_keys):
        return Edit("edited", old[:1], new[:1])
    if place is None:
        return _without_common_end(rival, old, new)
    removed, added = place
    if not removed:
        return Edit("inserted", (), new[:added])
    if not added:
        if block := moved(old_keys, new_keys, removed):
            return Edit("moved", old[block.start : block.stop], old[block.start : block.stop])
        return Edit("dropped", old[:removed], ())
    if [message.role for message in old[:removed]] == [message.role for message in new[:added]]:
        return Edit("edited", old[:1], new[:1])
    return Edit("replaced", old[:removed], new[:added])


def _without_common_end(rival: Rival, old: Sequence[Message], new: Sequence[Message]) -> Edit:
    is_other_echo = len(old) == 1 and new[0].role == "assistant"
    if is_other_echo or _are_alike(old[0], new[0]) or _takes_in_reply(old, new[0]):
        return Edit("edited", old[:1], new[:1])
    if len(rival.steps) == 1 and not any(message.role == "assistant" for message in old[:-1]):
        return Edit("diverged", old[:-1] or old, new)
    return Edit("replaced", old, new)


def _takes_in_reply(old: Sequence[Message], message: Message) -> bool:
    """Whether it is the question with the reply appended, as from an agent whose history is one message."""
    if len(old) != 2 or old[0].role != message.role:
        return False
    question, reply = (one.text.strip() for one in old)
    text = message.text.lstrip()
    return bool(reply) and text.startswith(question) and reply in text[len(question) :]


def _is_new(rival: Rival, step: Step, edit: Edit, index: int, *, is_reply: bool) -> bool:
    """A title request may hold the task too, so without a reply in common it takes more to be related."""
    if step.before or rival.shares_reply or not edit.change:
        return False
    first = rival.steps[0]
    has_same_setup = (first.frame, first.system) == (step.frame, step.system)
    if has_same_setup and edit.new:
        repeats_request = index == len(first.messages)
        if repeats_request or _takes_in_reply([*first.messages[index:], first.turn.reply], edit.new[0]):
            return False
    if not rival.shares_question:
        return True
    is_compacted = has_same_setup and rival.converses and edit.change in ("dropped", "replaced")
    is_touched_up = edit.change == "edited" and _are_alike(edit.old[0], edit.new[0])
    return not (is_reply or is_compacted or is_touched_up)


def _is_in_system_prompt(step: Step, index: int, edit: Edit) -> bool:
    messages = (*step.messages[:index], *edit.old, *edit.new)
    return bool(edit.change) and not step.before and all(message.role == "system" for message in messages)


def _other_setting(other: Step, step: Step) -> Fork | None:
    settings: dict[ForkCause, tuple[bytes, bytes]] = {
        "tools": (other.frame.tools, step.frame.tools),
        "template_kwargs": (other.frame.template_kwargs, step.frame.template_kwargs),
    }
    for cause, values in settings.items():
        # Matching does not mind the order of keys.
        if values[0] != values[1] and len({digest(msgspec.json.decode(value)) for value in values}) > 1:
            texts = (msgspec.json.format(value).decode() for value in values)
            return Fork(cause, other.turn.id, None, *excerpts(*texts), change="edited")
    return None


def _new_conversation(other: Step, step: Step, index: int) -> Fork:
    """Its cause is that of the first difference, since released SDKs refuse any cause of its own."""
    old, new = [*other.messages, other.turn.reply][index : index + 1], step.messages[index : index + 1]
    cause: ForkCause = "message"
    if _system_prompt(other) != _system_prompt(step):
        cause = "system_prompt"
    elif setting := _other_setting(other, step):
        cause = setting.cause
    elif new and _are_alike(*old, *new) and not _is_quoted(*old, *new):
        return Fork(cause, other.turn.id, index, *excerpts(_spelled(old), _spelled(new)), "new_similar")
    return Fork(cause, other.turn.id, after=shortened(_spelled(step.messages[-1:])), change="new")


def _of_slide(slide: Slide, step: Step) -> Fork:
    messages, shared = messages_of(slide.steps), set(step.path())
    is_system = all(message.role == "system" for message in messages[: slide.dropped.stop])
    steps = [one for one in slide.steps if one not in shared]
    edit = Edit("dropped", messages[slide.dropped], ())
    return _of_messages("system_prompt" if is_system else "message", steps, slide.dropped.start, edit)


def _of_messages(cause: ForkCause, steps: list[Step], index: int, edit: Edit) -> Fork:
    """`steps` are those of the earlier conversation, from where the two part."""
    other_id, counts = steps[0].turn.id, (len(edit.old), len(edit.new))
    if edit.change == "edited":
        return Fork(
            cause, other_id, index, *excerpts(_spelled(edit.old), _spelled(edit.new)), "edited", *counts
        )
    # A row that holds an equal reply in place of the echoed one has a call's id beside another's result.
    before, after = (shortened(_spelled(messages, with_ids=False)) for messages in (edit.old, edit.new))
    compared_id = steps[-1].turn.id if len(steps) > 1 else None
    return Fork(cause, other_id, index, before, after, edit.change, *counts, compared_id)


def _system_prompt(root: Step) -> list[bytes]:
    return [message.digest for message in takewhile(lambda message: message.role == "system", root.messages)]


def _are_alike(one: Message, other: Message) -> bool:
    answers_same_call = one.tool_call_id != "" and one.tool_call_id == other.tool_call_id
    return answers_same_call or (one.role == other.role and are_alike(_content(one), _content(other)))


def _is_quoted(one: Message, other: Message) -> bool:
    """Whether one holds the whole of the other, as a request for a title holds the task."""
    shorter, longer = sorted(map(_content, (one, other)), key=len)
    return shorter in longer


def _content(message: Message) -> str:
    return "\n".join([message.text_with(_named), *(call.arguments for call in message.tool_calls)])


def _spelled(messages: Sequence[Message], *, with_ids: bool = True) -> str:
    lines = []
    for message in messages:
        speaker = " ".join(filter(None, (message.role, message.name, message.tool_call_id * with_ids)))
        lines.append(f"{speaker}: {message.text_with(_named)}")
        lines += [f"{call.id}: " * with_ids + f"{call.name}({call.arguments})" for call in message.tool_calls]
    return "\n".join(lines)


def _named(image: Image) -> str:
    return f"[image {image.digest[:12]}]"
