"""What a row earned, and which of its tokens that lies on."""

from client_sdk.episode import Episode
from client_sdk.records import Trajectory


def rewarded_rows(episode: Episode) -> list[tuple[Trajectory, float]]:
    """The rows that may be trained, each with its reward."""
    if episode.reward_score is None:
        return []
    rows = [row for row in episode.trajectories if row.kind != "frozen" and row.response_ids]
    # An episode made by hand may have its reward nowhere but on itself.
    labelled = any(row.reward_score is not None for row in rows)
    found = []
    for row in rows:
        # Without agents the episode's stands, since a caller may have changed it after the run.
        if row.agent is None or not labelled:
            found.append((row, episode.reward_score))
        elif row.reward_score is not None:
            found.append((row, row.reward_score))
    return found


def agent_rewards(episode: Episode) -> dict[str, float]:
    """Those of the agents that have their own. One may have a reward and no row."""
    if not episode.scored:
        return {}
    given = episode.result.agent_rewards if episode.result else {}
    return given | {
        row.agent: reward
        for row, reward in rewarded_rows(episode)
        if row.agent is not None and (row.agent in given or reward != episode.reward_score)
    }


def advantage_of(row: Trajectory, episode: Episode) -> float | None:
    """An agent with a reward of its own never takes the episode's."""
    by_turn = row.advantage is not None and any(turn.advantage is not None for turn in row.turns)
    if row.agent is None and episode.advantage is not None and not by_turn:
        return episode.advantage
    if row.advantage is None and row.agent not in agent_rewards(episode):
        return episode.advantage
    return row.advantage


def token_rewards(row: Trajectory, reward: float) -> dict[int, float]:
    """By position in the response. They sum to `reward`.

    The remainder holds the rewards of the turns that end in another row, or past a limit's cut.
    """
    length = len(row.response_ids)
    held = [turn for turn in row.turns if turn.start < min(turn.end, length)]
    rewards = {turn.end - 1: turn.reward for turn in held if turn.reward and turn.end <= length}
    # A cut may end a row in a tool's output, where trainers pass over a reward.
    last = min(held[-1].end, length) - 1 if held else length - 1
    rewards.pop(last, None)
    return rewards | {last: reward - sum(rewards.values())}
