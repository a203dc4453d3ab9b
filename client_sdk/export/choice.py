"""Which rows each episode of a group gives, at which baseline, and what stands in where it has none."""

from collections import defaultdict
from collections.abc import Callable
from statistics import mean

from msgspec import Struct, structs

from client_sdk.earnings import agent_rewards, rewarded_rows
from client_sdk.episode import Episode
from client_sdk.records import Trajectory

Baseline = str | None
"""An agent with rewards of its own, or `None` for the episodes' rewards."""
Fit = Callable[[Trajectory, Episode], Trajectory | None]


class Choice(Struct):
    row: Trajectory
    reward: float
    baseline: Baseline
    counts: bool = True
    row_index: int = -1


def choose(group: list[Episode], fit: Fit, *, main_only: bool) -> list[list[Choice]]:
    """For each episode at least one, and with `main_only` exactly one. Those at a baseline are adjacent.

    Where the group has only one baseline, that is given as `None`.
    """
    own = {agent for episode in group for agent in agent_rewards(episode)}
    offered = [_offered(episode, own, main_only) for episode in group]
    main_first = sorted((one for found in offered for one in found), key=lambda one: one.row.kind != "main")
    baselines = list(dict.fromkeys(one.baseline for one in main_first)) or [None]
    chosen = [
        _fitted(episode, found, baselines, fit, main_only)
        for episode, found in zip(group, offered, strict=True)
    ]
    stand_in = _mean_at(baselines[0], chosen)
    chosen = [found or [Choice(_placeholder(None), stand_in, baselines[0], counts=False)] for found in chosen]
    if len(baselines) == 1:
        for found in chosen:
            for one in found:
                one.baseline = None
    return chosen


def _offered(episode: Episode, own: set[str], main_only: bool) -> list[Choice]:
    places = {id(row): index for index, row in enumerate(episode.trajectories)}
    offered = [
        Choice(row, reward, row.agent if row.agent in own else None, row_index=places[id(row)])
        for row, reward in rewarded_rows(episode)
        if (row.kind == "main" or not main_only) and row.response_ids
    ]
    return offered[-1:] if main_only else offered


def _fitted(
    episode: Episode, offered: list[Choice], baselines: list[Baseline], fit: Fit, main_only: bool
) -> list[Choice]:
    """A reward with no row to lie on still counts at its baseline, by a placeholder."""
    if episode.reward_score is None:
        return []
    if main_only and episode.main and episode.main.turns and not offered:
        # The main agent has no reward, so the episode's is another agent's.
        return []
    at: dict[Baseline, list[Choice]] = defaultdict(list)
    for one in offered:
        if row := fit(one.row, episode):
            at[one.baseline].append(structs.replace(one, row=row))
    for one in offered:
        if one.baseline not in at:
            at[one.baseline].append(Choice(_placeholder(one.row.agent), one.reward, one.baseline))
    rewards: dict[Baseline, float] = {None: episode.reward_score}
    rewards.update(agent_rewards(episode).items())
    for baseline in baselines:
        if baseline not in at and baseline in rewards and not (main_only and at):
            at[baseline].append(Choice(_placeholder(baseline), rewards[baseline], baseline))
    parts = sorted((sorted(found, key=_rank) for found in at.values()), key=lambda found: _rank(found[-1]))
    return [one for found in parts for one in found]


def _rank(one: Choice) -> tuple[bool, bool, bool]:
    """verl and SkyRL take an episode's advantage from its last row, and get 0 if that row is all masked."""
    return 1 in one.row.response_mask, bool(one.row.turns), one.row.kind == "main"


def _mean_at(baseline: Baseline, chosen: list[list[Choice]]) -> float:
    by_episode = ([one.reward for one in found if one.baseline == baseline] for found in chosen)
    # Unlike `fmean`, this is exact, so a group of equal rewards does not come to look mixed.
    return mean([rewards[-1] for rewards in by_episode if rewards] or [0.0])


def _placeholder(agent: str | None) -> Trajectory:
    """Trainers refuse an empty response. Every vocabulary has the id 0."""
    return Trajectory(
        prompt_ids=[0],
        response_ids=[0],
        response_mask=[0],
        response_logprobs=[0.0],
        num_turns=0,
        kind="main",
        messages=[],
        turns=[],
        agent=agent,
    )
