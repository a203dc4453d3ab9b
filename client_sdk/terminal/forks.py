"""Why a turn began a new row. The titles are those of the viewer's cards, in `causes.js`."""

from collections.abc import Sequence
from typing import NamedTuple

from client_sdk.formats.values import counted
from client_sdk.records import Fork, RecordedTurn, Trajectory, Vocabulary
from client_sdk.rows.lazy import peek, recorded_turns
from client_sdk.terminal.screen import Screen
from client_sdk.terminal.spelling import Spelling

CHARS_BEFORE = 40
SHOWN_CHARS = 160
TOKENS_BEFORE, TOKENS_AFTER = 4, 32
ONE_EXCERPT = {"moved": "moved", "new": "asks"}
"""By change, what `after` is called where there is nothing to compare it with."""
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


class Place(NamedTuple):
    name: str
    row: Trajectory
    turn: RecordedTurn


def turn_places(rows: Sequence[Trajectory]) -> dict[str, Place]:
    """By id, each turn's place in the first row that holds it."""
    places: dict[str, Place] = {}
    for index, row in enumerate(rows):
        for number, turn in enumerate(recorded_turns(row), 1):
            if turn.id not in places:
                places[turn.id] = Place(f"turn {number} of row {index}", row, turn)
    return places


def print_fork(screen: Screen, fork: Fork, own: Place, other: Place | None, vocabulary: Vocabulary) -> None:
    """`other` is `None` if its row was not kept."""
    where = "" if fork.message_index is None else f" (at message {fork.message_index})"
    compare = f" Compare {other.name}." if other and fork.change != "new" else ""
    screen.tell("fork", f"{own.name}: {_title(fork)}{where}.{compare}")
    if fork.cause == "template" and other:
        texts = _rewritten(other, own, vocabulary)
    else:
        texts = _excerpts(fork, full=screen.full)
    for kind, text in texts.items():
        screen.tell(kind, text, "dim")


def _excerpts(fork: Fork, *, full: bool) -> dict[str, str]:
    texts = {"was": fork.before, "now": fork.after}
    if fork.change in ONE_EXCERPT:
        texts = {ONE_EXCERPT[fork.change]: fork.after}
    start = max(0, _first_difference(fork.before, fork.after) - CHARS_BEFORE) if "was" in texts else 0
    return {kind: text if full else _part(text, start) for kind, text in texts.items() if text}


def _rewritten(other: Place, own: Place, vocabulary: Vocabulary) -> dict[str, str]:
    """The record has no excerpts of what a template did, since only the rows' tokens show that."""
    old, new = _ids(other.row, other.turn.end), _ids(own.row, own.turn.start)
    parting = _first_difference(old, new)
    if parting == len(old):
        return {}
    start, end = max(0, parting - TOKENS_BEFORE), parting + TOKENS_AFTER

    def spelled(row: Trajectory, ids: list[int]) -> str:
        text = "".join(Spelling(row, vocabulary).pieces(ids)[start:end])
        return "…" * (start > 0) + text + "…" * (len(ids) > end)

    return {"was": spelled(other.row, old), "now": spelled(own.row, new)}


def _ids(row: Trajectory, end: int) -> list[int]:
    return [*peek(row, "prompt_ids"), *peek(row, "response_ids")[:end]]


def _first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def _title(fork: Fork) -> str:
    if fork.change is None and fork.cause in WITHOUT_CHANGE:
        return WITHOUT_CHANGE[fork.cause]
    old, new = (counted(count, "message") for count in (fork.old_messages, fork.new_messages))
    title = BY_CHANGE.get(fork.change or "", BY_CAUSE[fork.cause])
    return title.format(old=old, new=new, new_count=fork.new_messages)


def _part(text: str, start: int) -> str:
    end = start + SHOWN_CHARS
    return "…" * (start > 0) + text[start:end] + "…" * (len(text) > end)
