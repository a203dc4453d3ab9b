"""How long a silent replica held turns, going by the engines' journals and the agents' receipts."""

import math
from collections import defaultdict
from dataclasses import dataclass

TAKEOVER_SECONDS = 30


@dataclass
class Silence:
    """A time in which a replica was frozen or cut off."""

    name: str
    address: str
    began: float
    ended: float


@dataclass
class Takeover:
    longest_wait: float
    """Until another replica had the turn in an engine. Sampling it again takes as long as any reply."""
    slowest_turn: float
    """From the agent's first try to its whole reply."""


def takeover_in(silence, receipts, steps):
    tries = defaultdict(list)
    for step in sorted((step for step in steps if step.question), key=lambda step: step.time):
        tries[step.question].append(step)
    turns = [one for one in receipts if one.began < silence.ended and one.ended > silence.began]
    return Takeover(
        max((_wait(silence, turn, tries[turn.question]) for turn in turns), default=0),
        max((turn.ended - turn.began for turn in turns), default=0),
    )


def _wait(silence, turn, tries):
    """A turn that was sent to the replica after it fell silent is in no journal until it is taken over."""
    before = [step for step in tries if step.time <= silence.began]
    if before and before[-1].replica != silence.address:
        return 0
    elsewhere = (step.time for step in tries[len(before) :] if step.replica != silence.address)
    return min(next(elsewhere, math.inf), turn.ended) - max(silence.began, turn.began)
