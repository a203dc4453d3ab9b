"""For trainers that compute advantages themselves: whether they would compare the right rewards."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from msgspec import structs

from client_sdk.columns import MASK
from client_sdk.export.choice import Baseline
from client_sdk.export.rows import TrainingRow, by_episode

SAME_MAIN_AGENT = "Name the same agent's reply as final_turn in each episode."
ONLY_MAIN = 'Pass select="main" to train only the row that holds the answer.'

logger = logging.getLogger(__name__)


def require_one_baseline(entries: Iterable[tuple[Hashable, Baseline]], trainer: str, way_out: str) -> None:
    """Refuses a group in which the trainer would measure one agent against another."""
    first: dict[Hashable, Baseline] = {}
    for group, baseline in entries:
        if first.setdefault(group, baseline) != baseline:
            raise ValueError(
                f"The agent {baseline or first[group]!r} has rewards of its own, and shares a group with "
                f"another agent's rows, but {trainer} has one baseline for a group. {way_out} Or give all "
                'agents but one {"train": False}, or use to_arrays, verl or slime, which keep agents apart.'
            )


def entries_of(rows: Iterable[TrainingRow]) -> list[tuple[Hashable, Baseline]]:
    return [(row.group, row.baseline) for row in rows]


def mask_lone(rows: list[TrainingRow], *, stand_ins: bool) -> list[TrainingRow]:
    """Masks an episode that is alone at its baseline, in a group of several.

    verl and SkyRL would give it baseline 0, and so its raw reward as its advantage.
    `stand_ins` says whether the trainer gets the placeholders of unscored episodes.
    """
    sizes = Counter(found[0].group for found in by_episode(rows))
    members: dict[Hashable, set[int]] = defaultdict(set)
    for row in rows:
        if stand_ins or row.counts:
            members[row.group, row.baseline].add(row.episode_index)
    masked = []
    for found in by_episode(rows):
        size = sizes[found[0].group]
        lone = {row.baseline for row in found if size > 1 and len(members[row.group, row.baseline]) == 1}
        if lone and found[0].counts:
            for agent in lone:
                whose = "" if agent is None else f" for the agent {agent!r}"
                logger.warning(
                    "A group has one scored episode of %d%s, so its tokens are masked.", size, whose
                )
            masked += _masked(found, lone)
        else:
            masked += found
    return masked


def warn_of_turn_advantages(rows: list[TrainingRow], trainer: str) -> None:
    if any(turn.advantage is not None for row in rows for turn in row.trajectory.turns):
        logger.warning(
            "The turns' advantages are not exported: %s computes its own from the rewards. "
            "Only to_arrays carries them.",
            trainer,
        )


def _masked(rows: list[TrainingRow], baselines: set[Baseline]) -> list[TrainingRow]:
    lost = sum(row.mask.count(1) for row in rows if row.baseline in baselines)
    masked = []
    for row in rows:
        mask = MASK.blank(len(row.mask)) if row.baseline in baselines else row.mask
        masked.append(structs.replace(row, columns=row.columns | {MASK: mask}, left_out=row.left_out + lost))
    return masked
