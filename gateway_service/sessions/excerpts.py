"""Short pieces of two texts that show how they differ. A `…` stands for what is left out."""

from gateway_service.sessions.deltas import shared_length

WHOLE_CHARS = 600
CONTEXT_CHARS = 120
CHANGED_CHARS = 400
# Two texts are in step again where they have so many characters in common.
PROBE_CHARS = 32
PROBE_OFFSETS = (0, 8, 16, 32, 64, 128, 256)


def excerpts(before: str, after: str) -> tuple[str, str]:
    """Around their first difference. Both begin and end in the same text, so no cut looks like an edit."""
    if max(len(before), len(after)) <= WHOLE_CHARS:
        return before, after
    start = _common_start(before, after)
    lead = "…" * (start > CONTEXT_CHARS) + before[max(0, start - CONTEXT_CHARS) : start]
    before, after = before[start:], after[start:]
    old, new = _changed_lengths(before, after)
    shown = min(_common_start(before[old:], after[new:]), CONTEXT_CHARS)
    goes_on = len(before) > old + shown or len(after) > new + shown
    trail = before[old : old + shown] + "…" * goes_on
    return lead + shortened(before[:old]) + trail, lead + shortened(after[:new]) + trail


def shortened(text: str) -> str:
    if len(text) <= WHOLE_CHARS:
        return text
    return f"{text[: CHANGED_CHARS // 2]} … {text[-CHANGED_CHARS // 2 :]}"


def are_alike(one: str, other: str) -> bool:
    """Whether one reads as an edit of the other: at least half is the same."""
    start = _common_start(one, other)
    at_the_ends = start + _common_start(one[start:][::-1], other[start:][::-1])
    half = max(len(one), len(other)) / 2
    return (
        at_the_ends >= half or sum(map(len, set(one.splitlines()).intersection(other.splitlines()))) >= half
    )


def _changed_lengths(before: str, after: str) -> tuple[int, int]:
    """How much of each comes before the two are in step again."""
    end = _common_start(before[::-1], after[::-1])
    old, new = before[: len(before) - end], after[: len(after) - end]
    places = [(len(old), len(new))]
    if max(len(old), len(new)) > WHOLE_CHARS:
        places += _probed(old, new)
        places += [place[::-1] for place in _probed(new, old)]
    return min(places, key=sum)


def _probed(one: str, other: str) -> list[tuple[int, int]]:
    """Where pieces from the beginning of one text are in both."""
    offsets = (at for at in PROBE_OFFSETS if at + PROBE_CHARS <= len(one))
    places = ((at, other.find(one[at : at + PROBE_CHARS])) for at in offsets)
    return [(at, found) for at, found in places if found >= 0]


def _common_start(one: str, other: str) -> int:
    return shared_length(one, 0, other, 0)
