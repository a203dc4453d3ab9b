"""An episode is one run of an agent on one sample. A group is the episodes of one sample."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct

from client_sdk import advantages, earnings
from client_sdk.advantages import Estimator, OfGroup, OfRewards
from client_sdk.records import Trajectory, TurnSpan
from client_sdk.result import TaskResult
from client_sdk.rows.lazy import recorded_turns, turns_except

EpisodeStatus = Literal["ok", "failed", "timeout"]
StopReason = Literal["done", "context_overflow", "max_turns", "timeout", "error", "infrastructure"]


class Attempt(Struct, frozen=True, kw_only=True):
    """What is kept of a run of an episode that was then run again."""

    stop_reason: StopReason | None
    error: str | None
    session_id: str


class Episode(Struct, kw_only=True):
    """A failed or timed-out episode keeps the rows that it got to. Train only on those that are `scored`."""

    group_id: str
    sample_index: int
    repeat_index: int
    status: EpisodeStatus
    error: str | None = None
    reward_score: float | None = None
    advantage: float | None = None
    finished: bool | None = None
    reward_metrics: dict[str, float] = {}
    reward_components: list[float] = []
    result: TaskResult | None = None
    metadata: dict[str, Any] = {}
    sample: dict[str, Any] = {}
    session_id: str = ""
    model: str = ""
    attempts: int = 1
    seconds: float = 0.0
    dropped: dict[str, int] = {}
    # Batches that an earlier release saved lack these, up to the rows.
    stop_reason: StopReason | None = None
    base_reward: float | None = None
    """What turn rewards were added to, if there are any and there was a reward to add them to."""
    main_guessed: bool = False
    incidents: dict[str, int] = {}
    earlier_attempts: list[Attempt] = []
    model_seconds: float | None = None
    other_seconds: float | None = None
    run_id: str = ""
    trajectories: list[Trajectory] = []

    @property
    def scored(self) -> bool:
        """Whether it counts in its group's baseline. A scored episode has at least one row."""
        return self.reward_score is not None

    @property
    def main(self) -> Trajectory | None:
        """The row that holds the final answer."""
        return next((row for row in self.trajectories if row.kind == "main"), None)

    @property
    def turns(self) -> list[TurnSpan]:
        """Those of its rows that are not frozen. Rows share the turns before a fork, and each comes once."""
        turns: dict[str, TurnSpan] = {}
        for row in self.trajectories:
            if row.kind != "frozen":
                turns |= {turn.id: turn for turn in turns_except(row, turns)}
        return list(turns.values())

    @property
    def weight_versions(self) -> list[str]:
        """The versions that its tokens were sampled from, oldest first."""
        turns = (turn for row in self.trajectories for turn in recorded_turns(row))
        return _oldest_first(span.version for turn in turns for span in turn.weight_versions)

    def __repr__(self) -> str:
        return (
            f"<Episode sample={self.sample_index} repeat={self.repeat_index} status={self.status} "
            f"reward={self.reward_score} rows={len(self.trajectories)} error={self.error!r}>"
        )


class Group(Struct):
    episodes: list[Episode]

    @property
    def group_id(self) -> str:
        return self.episodes[0].group_id

    @property
    def sample_index(self) -> int:
        return self.episodes[0].sample_index

    @property
    def sample(self) -> dict[str, Any]:
        return self.episodes[0].sample

    @property
    def rewards(self) -> list[float]:
        """One for each scored episode."""
        return [episode.reward_score for episode in self.episodes if episode.reward_score is not None]

    @property
    def weight_versions(self) -> list[str]:
        return _oldest_first(version for episode in self.episodes for version in episode.weight_versions)

    @property
    def oldest_version(self) -> str | None:
        return next(iter(self.weight_versions), None)

    @property
    def newest_version(self) -> str | None:
        return next(reversed(self.weight_versions), None)

    def assign_advantages(
        self, advantage: Estimator | OfRewards | None = None, *, of_group: OfGroup | None = None
    ) -> None:
        """`advantage` is an estimator's name, or maps `rewards` to as many advantages. The default is "mean".

        `of_group` takes a function of the group in its place, as the option `advantage` does.
        """
        if advantage is not None and of_group is not None:
            raise TypeError("Give advantage or of_group, not both")
        advantages.assign(self, of_group or advantages.from_rewards(advantage or "mean"))


Advantage = Estimator | Callable[[Group], Any]


def attempts_of(episode: Episode) -> list[Attempt]:
    """The earlier attempts of the episode that is run in its place."""
    last = Attempt(stop_reason=episode.stop_reason, error=episode.error, session_id=episode.session_id)
    return [*episode.earlier_attempts, last]


def failed_unscored(episode: Episode) -> bool:
    """A failure that an option scores is an outcome like any other: it is trained on, and not run again."""
    return episode.status == "failed" and not episode.scored


def mixed_rewards(group: Group) -> bool:
    """The filter of dynamic sampling: whether rewards, one agent's rewards or turns' advantages differ."""
    return earnings.are_mixed({signal for episode in group.episodes for signal in earnings.signals(episode)})


def _oldest_first(versions: Iterable[str]) -> list[str]:
    """By the numbers in a label, so that "default" < "step-9" < "step-10"."""
    return sorted(set(versions), key=lambda label: ([int(n) for n in re.findall(r"[0-9]+", label)], label))
