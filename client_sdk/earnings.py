"""Whose reward each row has: its agent's own, or the episode's."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from client_sdk.records import Trajectory

if TYPE_CHECKING:
    from client_sdk.episode import Episode

Signal = tuple[Hashable, float]
"""A number that training compares with the group's others under the same key."""

_OF_TURNS = object()


def agent_rewards(episode: "Episode") -> dict[str, float]:
    """Those of the agents that have their own. One may have a reward and no row."""
    if not episode.scored:
        return {}
    on_rows = {
        row.agent: row.reward_score
        for row in episode.trajectories
        if row.agent is not None and row.kind != "frozen" and row.reward_score is not None
    }
    if episode.result is None:
        # One that is ok without a result was made by hand, and only its rows can tell.
        by_hand = on_rows if episode.status == "ok" else {}
        return {agent: reward for agent, reward in by_hand.items() if reward != episode.reward_score}
    named = episode.result.agent_rewards
    if named and episode.result.turn_rewards and episode.base_reward is None:
        # With no reward to share, the other agents have those of their own turns.
        return named | on_rows
    return {agent: on_rows.get(agent, reward) for agent, reward in named.items()}


def rewarded_rows(episode: "Episode") -> list[tuple[Trajectory, float]]:
    """The rows that may be trained, each with its reward.

    One that shares the episode's gets it from there, since a caller may have changed it after the run.
    """
    if episode.reward_score is None:
        return []
    own = agent_rewards(episode)
    rows = [row for row in episode.trajectories if row.kind != "frozen"]
    # An episode that was made or scored by hand may have its reward nowhere but on itself.
    labelled = any(row.reward_score is not None for row in rows)
    return [
        (row, own.get(row.agent or "", episode.reward_score))
        for row in rows
        if row.agent is None or row.reward_score is not None or not labelled
    ]


def signals(episode: "Episode") -> set[Signal]:
    """Its reward, each agent's, and the advantages of its turns."""
    if episode.reward_score is None:
        return set()
    return {
        (None, episode.reward_score),
        *agent_rewards(episode).items(),
        *((row.agent, reward) for row, reward in rewarded_rows(episode)),
        *((_OF_TURNS, turn.advantage) for turn in episode.turns if turn.advantage is not None),
    }


def are_mixed(of_group: set[Signal]) -> bool:
    return len({key for key, _ in of_group}) < len(of_group)
