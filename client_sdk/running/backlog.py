"""A buffer's decisions: which group may start, which is given out, and which has gone stale. No I/O."""

import math
import time
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from client_sdk.episode import Group
from client_sdk.running.options import require_count
from client_sdk.running.position import Position

# A group may hang. So it is waited for only this many times as long as the slowest group so far took.
OVERDUE_FACTOR = 10
OVERDUE_LEAST_SECONDS = 2.0


@dataclass(eq=False)
class Entry:
    """One try at a sample's group. It has begun once its first episode has."""

    index: int
    sample: dict[str, Any]
    times_stale: int = 0
    outages: frozenset[int] = frozenset()
    """Those that it was lost in, each known by how many groups had succeeded before it."""
    begun_step: int | None = None
    begun_at: float = math.inf
    group: Group | None = None


class Backlog:
    """A sample is `queued`, then `held` while its group runs or is ready, then given out or dropped."""

    def __init__(
        self,
        capacity: int,
        max_staleness: int | None,
        start: Position,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        require_count(capacity, "capacity")
        if max_staleness is not None:
            require_count(max_staleness, "max_staleness", least=0)
        self.capacity = capacity
        self.step = start.step
        self.queued: list[Entry] = []
        self.held: set[Entry] = set()
        self.asked: dict[object, int] = {}
        """How many groups each call of `take` is waiting for."""
        self.source_has_ended = False
        self._max_staleness = math.inf if max_staleness is None else max_staleness
        self._clock = clock
        self._drawn = start.drawn
        self._not_drawn_again = set(start.pending)
        self._taken_this_step = 0
        self._taken_last_step = 1
        self._finished = 0
        self._slowest_seconds = 0.0

    def add(self, index: int, sample: dict[str, Any]) -> None:
        self._drawn = max(self._drawn, index + 1)
        self._not_drawn_again.discard(index)
        self.queued.append(Entry(index, sample))

    def has_room(self, stopping: int = 0) -> bool:
        """For one more group, beside those held and the stale ones that are still `stopping`."""
        if len(self.held) + stopping >= self.capacity:
            return False
        expected = sum(not self._is_overdue(entry) for entry in self.held)
        return expected < self._demand_through(self.step + self._max_staleness)

    def admit(self) -> Entry:
        entry = self.queued.pop(0)
        self.held.add(entry)
        return entry

    def begin(self, entry: Entry) -> None:
        if entry.begun_step is None:
            entry.begun_step = self.step
            entry.begun_at = self._clock()

    def finish(self, entry: Entry, group: Group) -> None:
        entry.group = group
        self._finished += 1
        self._slowest_seconds = max(self._slowest_seconds, self._clock() - entry.begun_at)

    def drop(self, entry: Entry) -> None:
        self.held.remove(entry)

    def requeue(self, entry: Entry, *, stale: bool = False) -> None:
        self.held.remove(entry)
        again = Entry(entry.index, entry.sample, entry.times_stale + stale, entry.outages)
        insort(self.queued, again, key=lambda one: one.index)

    def choose(self, k: int) -> list[Entry]:
        """The groups to give out now, or none if it is better to wait."""
        ready = sorted((entry for entry in self.held if entry.group is not None), key=self._urgency)
        if len(ready) < k:
            nothing_else_comes = self.source_has_ended and not self.queued and len(ready) == len(self.held)
            if not nothing_else_comes:
                return []
        elif self._would_strand_one(ready[:k]):
            return []
        return sorted(ready[:k], key=lambda entry: (-self.age_of(entry), entry.index))

    def give(self, chosen: list[Entry]) -> None:
        self.held.difference_update(chosen)
        self._taken_this_step += len(chosen)

    def advance(self) -> list[Entry]:
        """Goes to the next step. Gives the entries that are stale there, whose samples it queues again."""
        self.step += 1
        self._taken_last_step = self._taken_this_step or self._taken_last_step
        self._taken_this_step = 0
        stale = [entry for entry in self.held if self.age_of(entry) > self._max_staleness]
        for entry in stale:
            self.requeue(entry, stale=True)
        return stale

    def age_of(self, entry: Entry) -> int:
        return 0 if entry.begun_step is None else self.step - entry.begun_step

    @property
    def is_exhausted(self) -> bool:
        return self.source_has_ended and not self.queued and not self.held

    def position(self, also_pending: list[int]) -> Position:
        pending = {entry.index for entry in (*self.queued, *self.held)} | self._not_drawn_again
        return Position(1, self.step, self._drawn, sorted(pending.union(also_pending)))

    def _demand_through(self, last_step: float) -> float:
        """The groups that will be taken from now to the end of that step, if steps go on as they have."""
        each_step = max(self._taken_last_step, self._taken_this_step + sum(self.asked.values()))
        return each_step * (last_step - self.step + 1) - self._taken_this_step

    def _would_strand_one(self, chosen: list[Entry]) -> bool:
        """Whether an older group that still runs would find no place in the takes that come in time."""
        last = self._urgency(chosen[-1])
        passed_over = [
            entry
            for entry in self.held
            if entry.group is None and self._urgency(entry) < last and not self._is_overdue(entry)
        ]
        return any(
            place > self._demand_through(due)
            for place, due in enumerate(sorted(map(self._due_step, passed_over)), len(chosen) + 1)
        )

    def _urgency(self, entry: Entry) -> tuple[float, int]:
        return self._due_step(entry), entry.index

    def _due_step(self, entry: Entry) -> float:
        """Its last step, or sooner for a sample that keeps going stale, as uneven steps can make one do.

        Not after one loss: the group that it displaces would be lost, and would displace the next.
        """
        return self.step - self.age_of(entry) + self._max_staleness - max(0, entry.times_stale - 1)

    def _is_overdue(self, entry: Entry) -> bool:
        """The time allowed doubles with each try, so a task that is only long gets enough in the end."""
        too_few_to_compare = 2 * self._finished < len(self.held)
        if entry.group is not None or too_few_to_compare:
            return False
        allowed = max(OVERDUE_LEAST_SECONDS, OVERDUE_FACTOR * self._slowest_seconds)
        return self._clock() - entry.begun_at > allowed * (1 << min(entry.times_stale, 32))
