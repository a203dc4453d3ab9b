"""What TRL's two GRPO trainers take."""

from typing import Any, Unpack

from client_sdk.episode import Episode
from client_sdk.export.rows import Episodes, LimitKeywords, Limits, entries_of


def to_trl(episodes: Episodes, **limits: Unpack[LimitKeywords]) -> dict[str, list[Any]]:
    """The answer of a `rollout_func`: one row an episode, in order.

    TRL passes the `episode_*` columns on to reward functions, and leaves a `None` out of the baseline.
    """
    entries = entries_of(episodes, Limits(**limits), main_only=True)
    rows = [entry.rows[-1] for entry in entries]
    return {
        "prompt_ids": [row.prompt_ids for row in rows],
        "completion_ids": [row.response_ids for row in rows],
        "logprobs": [row.response_logprobs for row in rows],
        "env_mask": [row.response_mask for row in rows],
        "episode_reward": [entry.episode.reward_score for entry in entries],
        "episode_status": [entry.episode.status for entry in entries],
        "episode_metrics": [entry.episode.reward_metrics for entry in entries],
        "episode_metadata": [entry.episode.metadata for entry in entries],
        "left_out_tokens": [entry.left_out for entry in entries],
    }


def to_trl_rollout(episode: Episode, **limits: Unpack[LimitKeywords]) -> Any:
    """The `Rollout` that `generate_one` returns to `AsyncGRPOTrainer`, with all of the episode's rows."""
    from trl.trainer.async_grpo_trainer import Rollout, TurnRecord

    (entry,) = entries_of([episode], Limits(**limits), main_only=False)
    if not episode.scored:
        return Rollout(completion=[], completion_ids=[], turns=[])
    main = entry.rows[-1]
    return Rollout(
        completion=main.messages[-1:],
        completion_ids=main.response_ids,
        turns=[
            TurnRecord(row.prompt_ids, row.response_ids, row.response_logprobs, row.response_mask)
            for row in entry.rows
        ],
        reward=entry.reward,
    )
