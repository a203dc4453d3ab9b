"""From a group's rewards to the advantages of its episodes, rows and turns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import mean, stdev
from typing import TYPE_CHECKING, Any, Literal

from msgspec import structs

from client_sdk.earnings import agent_rewards, rewarded_rows
from client_sdk.result import finite, is_scalar
from client_sdk.rows.lazy import label_turns, recorded_turns

if TYPE_CHECKING:
    from client_sdk.episode import Episode, Group

Estimator = Literal["mean", "grpo", "rloo"]
OfRewards = Callable[[list[float]], Sequence[float]]
OfGroup = Callable[["Group"], Any]

# Rewards that differ by a rounding error must not be scaled up to a whole standard deviation.
GRPO_EPSILON = 1e-6


def _centered(rewards: list[float]) -> list[float]:
    # This mean is exact, so equal rewards give 0 and not a rounding error that a division would blow up.
    baseline = mean(rewards)
    return [reward - baseline for reward in rewards]


def _standardized(rewards: list[float]) -> list[float]:
    spread = stdev(rewards) if len(rewards) > 1 else 0.0
    return [value / (spread + GRPO_EPSILON) for value in _centered(rewards)]


def _leave_one_out(rewards: list[float]) -> list[float]:
    others = max(len(rewards) - 1, 1)
    return [value * (len(rewards) / others) for value in _centered(rewards)]


ESTIMATORS: dict[str, OfRewards] = {"mean": _centered, "grpo": _standardized, "rloo": _leave_one_out}


def require_advantage(advantage: object) -> None:
    if not callable(advantage) and not (isinstance(advantage, str) and advantage in ESTIMATORS):
        raise ValueError(f'advantage must be "mean", "grpo", "rloo" or a function, not {advantage!r:.80}')


def from_rewards(advantage: Estimator | OfRewards) -> OfGroup:
    require_advantage(advantage)
    function = advantage if callable(advantage) else ESTIMATORS[advantage]
    return lambda group: function(group.rewards)


def assign(group: "Group", advantage: OfGroup) -> None:
    """The function sees only the scored episodes, so that `episodes` and `rewards` line up."""
    scored = structs.replace(group, episodes=[episode for episode in group.episodes if episode.scored])
    for episode in group.episodes:
        _clear(episode)
    if not scored.episodes:
        return
    values = _answer(advantage, scored)
    for episode, value in zip(scored.episodes, values, strict=True):
        if is_scalar(value):
            episode.advantage = finite(value, "An advantage")
            for row, _ in rewarded_rows(episode):
                row.advantage = episode.advantage
        else:
            _assign_to_turns(episode, value)
    if all(map(is_scalar, values)):
        for agent in sorted({name for episode in scored.episodes for name in agent_rewards(episode)}):
            _assign_to_agent(scored, agent, advantage)


def _clear(episode: "Episode") -> None:
    episode.advantage = None
    for row in episode.trajectories:
        row.advantage = None
        label_turns(row, "advantage", {})


def _answer(advantage: OfGroup, group: "Group") -> list[Any]:
    """One item for each episode."""
    answer = advantage(group)
    if isinstance(answer, Mapping):
        ids = [[turn.id for turn in episode.turns] for episode in group.episodes]
        _require_turns(answer, {turn_id for own in ids for turn_id in own})
        return [{turn_id: answer[turn_id] for turn_id in own} for own in ids]
    values = _listed(answer)
    if len(values) != len(group.episodes):
        raise ValueError(f"advantage gave {len(values)} values for {len(group.episodes)} rewards")
    return values


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | set) or is_scalar(value):
        raise TypeError(f"advantage must give a number for each episode or each turn, not {value!r:.80}")
    return list(value)


def _require_turns(values: Mapping[Any, Any], ids: set[str]) -> None:
    if missing := ids - values.keys():
        raise ValueError(f"advantage gave no value for the turn {min(missing)!r}")
    if unknown := values.keys() - ids:
        raise ValueError(f"advantage gave a value for {unknown.pop()!r:.80}, which is no trained turn's id")


def _assign_to_turns(episode: "Episode", values: Any) -> None:
    """Rows and the episode get the mean of their turns, for whatever takes only one number."""
    ids = [turn.id for turn in episode.turns]
    if not isinstance(values, Mapping):
        listed = _listed(values)
        if len(listed) != len(ids):
            raise ValueError(f"advantage gave {len(listed)} values for an episode of {len(ids)} turns")
        values = dict(zip(ids, listed, strict=True))
    _require_turns(values, set(ids))
    by_id = {turn_id: finite(values[turn_id], "An advantage") for turn_id in ids}
    episode.advantage = mean(by_id.values())
    for row, _ in rewarded_rows(episode):
        row.advantage = mean(by_id[turn.id] for turn in recorded_turns(row))
        label_turns(row, "advantage", by_id)


def _assign_to_agent(group: "Group", agent: str, advantage: OfGroup) -> None:
    """Asks again, for the group as this agent had it: with its rewards, and only its rows."""
    views = []
    for episode in group.episodes:
        rows = [row for row, _ in rewarded_rows(episode) if row.agent == agent]
        reward = agent_rewards(episode).get(agent, episode.reward_score if rows else None)
        if reward is not None:
            views.append(structs.replace(episode, reward_score=reward, trajectories=rows))
    for view, value in zip(views, _answer(advantage, structs.replace(group, episodes=views)), strict=True):
        for row in view.trajectories:
            row.advantage = finite(value, "An advantage")
