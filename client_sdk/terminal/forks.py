"""Why a turn began a new row. The titles are those of the viewer's cards, in `causes.js`."""

from collections.abc import Mapping

from client_sdk.formats.values import counted
from client_sdk.records import Fork, Vocabulary
from client_sdk.rows.lazy import recorded_turns
from client_sdk.terminal.places import Place
from client_sdk.terminal.rewrite import first_difference, rewrite_of
from client_sdk.terminal.screen import Screen

CHARS_BEFORE = 40
SHOWN_CHARS = 160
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


def print_fork(
    screen: Screen, fork: Fork, own: Place, places: Mapping[str, Place], vocabulary: Vocabulary
) -> None:
    other = _other_place(fork, places)
    where = "" if fork.message_index is None else f" (at message {fork.message_index})"
    compare = (
        f" Compare turn {other.number} of row {other.row_index}." if other and fork.change != "new" else ""
    )
    screen.tell("fork", f"Turn {own.number}: {_title(fork)}{where}.{compare}")
    if fork.cause == "template" and other:
        texts = _rewritten(other, own, vocabulary, full=screen.full)
    else:
        texts = _excerpts(fork, full=screen.full)
    for kind, text in texts.items():
        screen.tell(kind, text, "dim")


def _other_place(fork: Fork, places: Mapping[str, Place]) -> Place | None:
    """In a row that holds what is quoted, if one was kept. Others may share the turn, and go on otherwise."""
    compared, other = places.get(fork.compared_id or fork.other_id), places.get(fork.other_id)
    if compared and other and fork.other_id in (turn.id for turn in recorded_turns(compared.row)):
        return other._replace(row_index=compared.row_index, row=compared.row)
    return compared


def _excerpts(fork: Fork, *, full: bool) -> dict[str, str]:
    texts = {"was": fork.before, "now": fork.after}
    if fork.change in ONE_EXCERPT:
        texts = {ONE_EXCERPT[fork.change]: fork.after}
    start = max(0, first_difference(fork.before, fork.after) - CHARS_BEFORE) if "was" in texts else 0
    return {kind: text if full else _part(text, start) for kind, text in texts.items() if text}


def _rewritten(other: Place, own: Place, vocabulary: Vocabulary, *, full: bool) -> dict[str, str]:
    """The record has no excerpts of what a template did, since only the rows' tokens show that."""
    texts = rewrite_of(other.row, other.turn.end, own.row, own.turn.start, vocabulary)
    if texts is None:
        return {"note": "No text changed."}
    return dict(zip(("was", "now"), texts if full else map(_ends, texts), strict=True))


def _title(fork: Fork) -> str:
    if fork.change is None and fork.cause in WITHOUT_CHANGE:
        return WITHOUT_CHANGE[fork.cause]
    old, new = (counted(count, "message") for count in (fork.old_messages, fork.new_messages))
    title = BY_CHANGE.get(fork.change or "", BY_CAUSE[fork.cause])
    return title.format(old=old, new=new, new_count=fork.new_messages)


def _part(text: str, start: int) -> str:
    end = start + SHOWN_CHARS
    return "…" * (start > 0) + text[start:end] + "…" * (len(text) > end)


def _ends(text: str) -> str:
    if len(text) <= 2 * SHOWN_CHARS:
        return text
    return f"{text[:SHOWN_CHARS]} … {text[-SHOWN_CHARS:]}"
