"""Why a turn began a new row. The titles are those of the viewer's cards, in `causes.js`."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from client_sdk.formats.values import counted
from client_sdk.records import Fork, Trajectory
from client_sdk.rows.lazy import recorded_turns
from client_sdk.terminal.screen import Screen

CHARS_BEFORE = 40
SHOWN_CHARS = 160
BY_CAUSE = {
    "repeat": "The same request came again",
    "agent": "Another agent spoke",
    "tools": "The tools changed",
    "template_kwargs": "The template's options changed",
    "system_prompt": "Another system prompt",
    "reply": "The agent edited a reply",
    "message": "A message changed",
    "template": "The template rewrote the history",
}
BY_CHANGE = {
    "new": "A new conversation",
    "new_similar": "A new conversation",
    "dropped": "The agent dropped {old}",
    "inserted": "The agent inserted {new}",
    "replaced": "The agent replaced {old} with {new_count}",
    "moved": "The agent moved {old}",
    "diverged": "Another request from the same point",
    "extended": "The agent added other text to a reply",
    "reformatted": "The agent sent a reply back in another form",
    "stray_placeholder": "A reply could not be continued",
}
WITHOUT_CHANGE = {"message": "The history differs", "reply": "The history differs at a reply"}
"""A gateway that records no `change` does not tell an edit from a dropped message."""


def turn_names(rows: Sequence[Trajectory]) -> dict[str, str]:
    """By id, each turn's place in the first row that holds it."""
    names: dict[str, str] = {}
    for index, row in enumerate(rows):
        for place, turn in enumerate(recorded_turns(row), 1):
            if turn.id not in names:
                names[turn.id] = f"turn {place} of row {index}"
    return names


def print_fork(screen: Screen, fork: Fork, place: int, names: Mapping[str, str]) -> None:
    """`place` is that of its turn in the row."""
    title = f"Turn {place}: {_title(fork)}"
    if fork.change == "new":
        screen.tell("fork", f"{title}.")
        return
    where = "" if fork.message_index is None else f" (at message {fork.message_index})"
    other = f" Compare {names[fork.other_id]}." if fork.other_id in names else ""
    screen.tell("fork", f"{title}{where}.{other}")
    texts = {"moved": fork.after} if fork.change == "moved" else {"was": fork.before, "now": fork.after}
    pairs = enumerate(zip_longest(fork.before, fork.after))
    start = max(0, next((at for at, (old, new) in pairs if old != new), 0) - CHARS_BEFORE)
    for kind, text in texts.items():
        if text:
            screen.tell(kind, text if screen.full else _part(text, start), "dim")


def _title(fork: Fork) -> str:
    if fork.change is None and fork.cause in WITHOUT_CHANGE:
        return WITHOUT_CHANGE[fork.cause]
    old, new = (counted(count, "message") for count in (fork.old_messages, fork.new_messages))
    title = BY_CHANGE.get(fork.change or "", BY_CAUSE[fork.cause])
    return title.format(old=old, new=new, new_count=fork.new_messages)


def _part(text: str, start: int) -> str:
    end = start + SHOWN_CHARS
    return "…" * (start > 0) + text[start:end] + "…" * (len(text) > end)
