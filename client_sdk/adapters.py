"""Ways to turn what an episode achieved into a reward."""

import logging
from collections.abc import Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from client_sdk.result import TaskResult, finite, is_scalar

logger = logging.getLogger(__name__)


class RewardAdapter(Protocol):
    def reward(self, result: TaskResult) -> float | Sequence[float] | NDArray[Any] | None:
        """A vector's mean is the reward, and its parts are kept as the episode's `reward_components`."""


class _SubgoalAdapter:
    _has_warned = False

    def _warn_if_blank(self, result: TaskResult) -> None:
        if not self._has_warned and all(
            result.extra_info.get(key) is None for key in ("success", "subgoals")
        ):
            self._has_warned = True
            logger.warning(
                '%s gives 0.0 to a result with neither "success" nor "subgoals" in its extra_info, '
                "whatever its reward (here %s). This is said only once.",
                type(self).__name__,
                result.reward,
            )


class SubgoalFraction(_SubgoalAdapter):
    """1.0 on success; else the share of subgoals passed; 0.0 if there are none."""

    def reward(self, result: TaskResult) -> float:
        self._warn_if_blank(result)
        if _succeeded(result):
            return 1.0
        subgoals = _subgoals(result)
        return sum(subgoals) / len(subgoals) if subgoals else 0.0


class SubgoalLadder(_SubgoalAdapter):
    """Subgoals are rungs, climbed in order up to the first that failed. Success is the top rung."""

    def __init__(self, rungs: Sequence[float] = (0.2, 0.6, 1.0)) -> None:
        self.rungs = [finite(rung, "A rung") for rung in rungs]
        if not self.rungs or any(low > high for low, high in pairwise([0.0, *self.rungs])):
            raise ValueError(f"Rungs must rise from 0, such as (0.2, 0.6, 1.0), not {self.rungs}")

    def reward(self, result: TaskResult) -> float:
        self._warn_if_blank(result)
        if _succeeded(result):
            return self.rungs[-1]
        subgoals = _subgoals(result)
        if len(subgoals) > len(self.rungs):
            raise ValueError(
                f"The result has {len(subgoals)} subgoals, and the ladder {len(self.rungs)} rungs"
            )
        return [0.0, *self.rungs][sum(takewhile(bool, subgoals))]


def _succeeded(result: TaskResult) -> bool:
    success = result.extra_info.get("success")
    return success is not None and _passed(success, 'extra_info["success"]')


def _subgoals(result: TaskResult) -> list[bool]:
    subgoals = result.extra_info.get("subgoals")
    if subgoals is None:
        return []
    if not isinstance(subgoals, Mapping | list | tuple | np.ndarray):
        raise TypeError(f'extra_info["subgoals"] must be a list or a dict of booleans, not {subgoals!r:.80}')
    values = subgoals.values() if isinstance(subgoals, Mapping) else subgoals
    return [_passed(value, "A subgoal") for value in values]


def _passed(value: Any, name: str) -> bool:
    # By truth value alone, "false" and {"passed": False} would both earn a reward.
    if not is_scalar(value) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r:.80}")
    return bool(value)
