"""Which rows make a data set, and an account of those that do not."""

import math
from collections import Counter
from typing import TypedDict

from msgspec import Struct

from client_sdk.earnings import rewarded_rows
from client_sdk.episode import Episode
from client_sdk.formats.values import counted
from client_sdk.records import Select, Trajectory
from client_sdk.running.options import kinds_of


class FilterKeywords(TypedDict, total=False):
    min_reward: float | None
    max_reward: float | None
    select: Select
    drop_cut_off: bool


class Filter(Struct, frozen=True):
    min_reward: float | None = None
    max_reward: float | None = None
    select: Select = "used"
    drop_cut_off: bool = False

    def __post_init__(self) -> None:
        kinds_of(self.select)
        low, high = self.bounds
        if not low <= high:
            raise ValueError(f"No reward is at least {low} and at most {high}.")

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self.min_reward, self.max_reward
        return -math.inf if low is None else low, math.inf if high is None else high

    @property
    def is_by_reward(self) -> bool:
        return self.min_reward is not None or self.max_reward is not None


class Kept(Struct, frozen=True):
    index: int
    """In its episode's `trajectories`."""
    row: Trajectory


class Selection:
    """`graded` says whether any episode of the batch is scored. If none is, a row needs no reward."""

    def __init__(self, wanted: Filter, *, graded: bool) -> None:
        self._wanted = wanted
        self._needs_reward = graded or wanted.is_by_reward
        self._left_out: Counter[str] = Counter()
        self._rowless = 0

    def rows(self, episode: Episode) -> list[Kept]:
        self._rowless += not episode.trajectories
        rewards = {id(row): reward for row, reward in rewarded_rows(episode)}
        kept = []
        for index, row in enumerate(episode.trajectories):
            if reason := self._reason_against(row, rewards.get(id(row)), episode):
                self.leave_out(reason)
            else:
                kept.append(Kept(index, row))
        return kept

    def leave_out(self, reason: str) -> None:
        """`reason` goes on from "3 rows"."""
        self._left_out[reason] += 1

    def account(self) -> str:
        """Empty if nothing was left out."""
        parts = [f"{counted(count, 'row')} {reason}" for reason, count in self._left_out.most_common()]
        if self._rowless:
            parts.append(f"{counted(self._rowless, 'episode')} with no row")
        return f"Left out: {'; '.join(parts)}." if parts else ""

    def _reason_against(self, row: Trajectory, reward: float | None, episode: Episode) -> str | None:
        wanted = self._wanted
        low, high = wanted.bounds
        if row.kind == "frozen":
            return "of a frozen agent"
        if row.kind not in kinds_of(wanted.select):
            return f"of the kind {row.kind}"
        if reward is None and episode.status != "ok":
            return "of an episode that failed or timed out, with no reward"
        if reward is None and self._needs_reward:
            return "with no reward"
        if reward is not None and reward < low:
            return f"with a reward below {low}"
        if reward is not None and reward > high:
            return f"with a reward above {high}"
        if row.stray_placeholder:
            return "in which the model sampled an image's placeholder id"
        if 1 not in row.response_mask:
            return "with no token to train"
        if wanted.drop_cut_off and is_cut_off(row):
            return "with a reply that the token cap cut off"
        return None


def is_cut_off(row: Trajectory) -> bool:
    return any(turn.finish_reason == "length" for turn in row.turns)
