"""Which weights are later than which. Engines report only labels, so this goes by those and by time."""

import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress

from client_sdk.labels import FIRST_LABEL, steps_ahead
from gateway_service.errors import Unavailable

Exchange = Callable[[Mapping[str, float]], Awaitable[Mapping[str, float]]]
"""Adds pushes to those that all replicas have seen, and gives them all."""


class Pushes:
    """When each label was last pushed to a worker."""

    def __init__(self, exchange: Exchange | None) -> None:
        self._exchange = exchange
        self._times: dict[str, float] = {}
        self._unshared: dict[str, float] = {}
        self._starts: set[str] = set()

    def note(self, label: str, moment: float) -> None:
        if label != FIRST_LABEL:
            self._times[label] = self._unshared[label] = moment

    def note_start(self, label: str) -> None:
        """A worker came up with these weights, which says nothing for their being new."""
        self._starts.add(label)

    def knows(self, label: str) -> bool:
        return label in self._times or label in self._starts

    def vouch_for(self, label: str, moment: float) -> None:
        """A session that began then expects these weights, so they were the trainer's by then."""
        if label not in self._times:
            self.note(label, moment)

    async def share(self) -> None:
        """While the store is away, what is known stands."""
        if self._exchange is None:
            return
        sent = dict(self._unshared)
        with suppress(Unavailable):
            shared = await self._exchange(sent)
            self._unshared = dict(self._unshared.items() - sent.items())
            self._times = {**shared, **self._unshared}

    def is_behind(self, label: str, expected: str) -> bool:
        """Also where it cannot be told which is later."""
        if expected in (label, FIRST_LABEL):
            return False
        if (ahead := steps_ahead(label, expected)) is not None:
            return ahead < 0
        return not self.was_pushed_after(label, expected)

    def was_pushed_after(self, label: str, other: str) -> bool:
        never_pushed = 0 if other in self._starts else math.inf
        return self._times.get(label, 0) > self._times.get(other, never_pushed)

    def oldest_allowed(self, expected: str, since: float) -> str:
        """The first weights are what a restarted worker has, so they do only until the next push."""
        if expected != FIRST_LABEL:
            return expected
        later = ((moment, label) for label, moment in self._times.items() if moment > since)
        return min(later, default=(since, FIRST_LABEL))[1]

    def latest(self, labels: Iterable[str]) -> str | None:
        found = None
        for label in labels:
            if found is None or not self.is_behind(label, found):
                found = label
        return found
