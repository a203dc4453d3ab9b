"""What a row earned, and which of its tokens that lies on."""

from client_sdk.earnings import agent_rewards
from client_sdk.episode import Episode
from client_sdk.records import Trajectory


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
