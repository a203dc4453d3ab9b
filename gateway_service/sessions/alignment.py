"""Lines up two lists of messages, each given by its key, that differ at their start."""

from collections import Counter
from collections.abc import Sequence

RUN_LENGTHS = (1, 2, 4)


def rejoining(old: Sequence[int], new: Sequence[int]) -> tuple[int, int] | None:
    """How many messages of each come before the two are in step again. `None` if they never are.

    Agents repeat themselves ("Continue."), so a run of messages that each has just once is trusted first.
    """
    places = [place for length in RUN_LENGTHS if (place := _first_unique_run(old, new, length))]
    if not places:
        # The last message is the one that is asked now. It is no sign of kept history.
        places = [(old.index(key), new.index(key)) for key in set(old).intersection(new[:-1])]
    if not places:
        return None
    removed, added = min(places, key=lambda place: place[::-1])
    while removed and added and old[removed - 1] == new[added - 1]:
        removed, added = removed - 1, added - 1
    return removed, added


def moved(old: Sequence[int], new: Sequence[int], skipped: int) -> range | None:
    """Where `new` passes over the first `skipped` of `old` but has them later: which of `old` were moved."""
    if old.count(old[0]) > 1 or old[0] not in new:
        return None
    place = new.index(old[0])
    if new[place : place + skipped] != old[:skipped]:
        return None
    # Two blocks have changed places, and the shorter one is said to have moved.
    return range(skipped) if skipped <= place else range(skipped, skipped + place)


def _first_unique_run(old: Sequence[int], new: Sequence[int], length: int) -> tuple[int, int] | None:
    old_runs, new_runs = (
        list(zip(*(keys[start:] for start in range(length)), strict=False)) for keys in (old, new)
    )
    in_old, in_new = Counter(old_runs), Counter(new_runs)
    for place, run in enumerate(new_runs):
        if in_old.get(run) == in_new[run] == 1:
            return old_runs.index(run), place
    return None
