"""A buffer's decisions, on seeded runs with a clock of their own."""

import json
import random
from collections import Counter
from itertools import count, cycle

import msgspec
import pytest

from client_sdk import Group
from client_sdk.running.backlog import Backlog
from client_sdk.running.position import Position


class Run:
    """Each group takes `seconds(index, times_stale)`. It checks the bounds at every move."""

    def __init__(self, seconds, capacity, max_staleness, *, length=None, state=None, keep=lambda index: True):
        self.seconds, self.capacity, self.max_staleness, self.keep = seconds, capacity, max_staleness, keep
        self.now, self.given, self.stale, self.began_in = 0.0, [], [], {}
        start = Position.of(state)
        self.steps = start.step
        self.backlog = Backlog(capacity, max_staleness, start, clock=lambda: self.now)
        self.source = (
            index
            for index in (count() if length is None else range(length))
            if index >= start.drawn or index in start.pending
        )

    def pass_time(self, seconds):
        backlog = self.backlog
        while backlog.has_room() and (backlog.queued or not backlog.source_has_ended):
            if backlog.queued:
                backlog.begin(entry := backlog.admit())
                self.began_in[entry] = self.steps
            elif (index := next(self.source, None)) is None:
                backlog.source_has_ended = True
            else:
                backlog.add(index, {})
        assert len(backlog.held) <= self.capacity
        self.now += seconds
        for entry in [entry for entry in backlog.held if entry.group is None]:
            if self.now >= entry.begun_at + self.seconds(entry.index, entry.times_stale):
                backlog.finish(entry, Group([]))
                if not self.keep(entry.index):
                    backlog.drop(entry)

    def take(self, k):
        self.backlog.asked[self] = k
        deadline = self.now + 5000
        while not (chosen := self.backlog.choose(k)) and not self.backlog.is_exhausted:
            self.pass_time(1)
            assert self.now < deadline, "take hangs"
        self.backlog.give(chosen)
        del self.backlog.asked[self]
        ages = [self.steps - self.began_in[entry] for entry in chosen]
        assert ages == sorted(ages, reverse=True)
        assert self.max_staleness is None or max(ages, default=0) <= self.max_staleness
        assert len(chosen) == k or self.backlog.is_exhausted
        self.given += [entry.index for entry in chosen]
        return chosen

    def step(self):
        self.steps += 1
        self.stale += [entry.index for entry in self.backlog.advance()]
        self.pass_time(0)

    def state(self):
        return json.loads(msgspec.json.encode(self.backlog.position([])))


def every_seventh_is_long(index, times_stale):
    return 9 if index % 7 == 3 else 1


@pytest.mark.parametrize("seed", range(60))
def test_each_kept_sample_is_given_once_whatever_the_trainer_does(seed):
    rng = random.Random(seed)
    lengths = [rng.choice([1, 1, 2, 5, 40]) for _ in range(80)]
    refused = set(rng.sample(range(80), rng.choice([0, 30])))
    given, state = [], None
    while True:
        run = Run(
            lambda index, _: lengths[index],
            capacity=rng.randint(1, 20),
            max_staleness=rng.choice([0, 1, 2, 5, None]),
            length=80,
            state=state,
            keep=lambda index: index not in refused,
        )
        for _ in range(rng.randint(0, 12)):
            run.take(rng.randint(1, run.capacity))
            for _ in range(rng.choice([0, 1, 1, 1, 3])):
                run.pass_time(rng.choice([0, 3]))
                run.step()
        given, state = given + run.given, run.state()
        assert len(state["pending"]) <= 21
        if run.backlog.is_exhausted:
            break
    assert sorted(given) == sorted(set(range(80)) - refused)


@pytest.mark.parametrize("max_staleness", [0, 1, 3])
@pytest.mark.parametrize("takes", [[4], [2, 2], [1]], ids=str)
def test_a_steady_trainer_wastes_no_group_however_large_the_capacity(max_staleness, takes):
    run = Run(every_seventh_is_long, 1000, max_staleness)
    for _ in range(40):
        for k in takes:
            run.take(k)
        run.step()
    assert run.stale == []
    assert len(run.backlog.held) == (max_staleness + 1) * sum(takes)


@pytest.mark.parametrize("max_staleness", [0, 1, 2])
@pytest.mark.parametrize("steps", [[[4], []], [[8], [1]], [[2, 2, 2], [1], [], []]], ids=str)
def test_no_sample_starves_under_uneven_steps(max_staleness, steps):
    run = Run(every_seventh_is_long, 16, max_staleness)
    for _, takes in zip(range(400), cycle(steps)):
        for k in takes:
            run.take(k)
        run.step()
    assert run.stale
    assert set(range(len(run.given) - 40)) <= set(run.given)
    assert len(run.state()["pending"]) <= 17


def test_short_groups_go_first_while_a_long_one_still_has_time():
    run = Run(lambda index, _: 9 if index == 0 else 1, 100, max_staleness=2)
    batches = []
    for _ in range(3):
        batches.append([entry.index for entry in run.take(2)])
        run.step()
    assert batches == [[1, 2], [3, 4], [0, 5]]


@pytest.mark.parametrize("max_staleness", [0, 2])
def test_a_group_that_hangs_once_holds_up_no_step_for_long(max_staleness):
    run = Run(lambda index, times_stale: 10**9 if (index, times_stale) == (1, 0) else 1, 100, max_staleness)
    for _ in range(8):
        run.take(4)
        run.step()
    assert (run.stale.count(1), run.given.count(1)) == (1, 1)
    assert run.now < 30


def test_a_task_far_longer_than_the_others_gets_its_time_in_the_end():
    run = Run(lambda index, _: 200 if index % 10 == 9 else 1, 100, max_staleness=1)
    for _ in range(60):
        run.take(4)
        run.step()
    assert set(range(220)) <= set(run.given)
    assert max(Counter(run.stale).values()) <= 5
    assert max(run.stale) < 100
