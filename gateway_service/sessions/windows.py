"""Knows a sliding window by its end: the request is an earlier one with its reply, less some messages.

Its start tells little where replies repeat, since it may then equal the start of any earlier request.
"""

from typing import NamedTuple

from gateway_service.sessions.histories import Histories, Step


class Slide(NamedTuple):
    steps: list[Step]
    """The whole earlier conversation."""
    dropped: slice
    """Of its messages."""


def find_slide(histories: Histories, step: Step, same: Step | None) -> Slide | None:
    """`same` is the latest earlier step with the same request."""
    replies = [index for index, message in enumerate(step.messages) if message.role == "assistant"]
    if step.turn.added or not (replies or step.before):
        return None
    last = max(replies, default=-1)
    kept = step.offset + last + 1
    since = max((one.number for one in (step.before, same) if one), default=-1)
    authors = [
        author
        for author in histories.authors(step, last)
        if author.number > since
        and author.end > kept
        and (author.turn.agent, author.frame) == (step.turn.agent, step.frame)
        # A full window keeps its size. An agent that goes back to an earlier request does not.
        and (same is None or author.end == step.end)
    ]
    new = histories.contents(step.path())[:-1] if authors else []
    for author in authors:
        steps = author.path()
        old = histories.contents(steps)
        dropped = _gap(old, new[:kept])
        # Those that come again after the reply were only moved.
        if dropped and not set(old[dropped]).issubset(new[kept:]):
            return Slide(steps, dropped)
    return None


def _gap(old: list[int], new: list[int]) -> slice | None:
    """The earliest stretch of `old` without which it is `new`."""
    start, count = len(new), len(old) - len(new)
    while start and new[start - 1] == old[start - 1 + count]:
        start -= 1
    return slice(start, start + count) if old[:start] == new[:start] else None
