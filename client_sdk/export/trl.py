"""What TRL's two GRPO trainers take."""

from copy import deepcopy
from typing import Any, Unpack

from client_sdk.columns import SAMPLING_MASK, TEACHER_LOGPROBS
from client_sdk.episode import Episode
from client_sdk.export.baselines import (
    ONLY_MAIN,
    SAME_MAIN_AGENT,
    entries_of,
    require_one_baseline,
    warn_of_turn_advantages,
)
from client_sdk.export.extras import EXPERTS, IMAGES
from client_sdk.export.libraries import importing
from client_sdk.export.rows import Episodes, LimitKeywords, Limits, training_rows

REFUSED_IN_ROLLOUTS = {
    IMAGES: "TRL takes no images from a rollout",
    EXPERTS: "TRL does not replay routing",
    TEACHER_LOGPROBS.name: "TRL's GRPO trainers have no teacher",
}
REFUSED = REFUSED_IN_ROLLOUTS | {
    SAMPLING_MASK.name: "of TRL's trainers only AsyncGRPOTrainer takes a rollout's"
}


def to_trl(episodes: Episodes, **limits: Unpack[LimitKeywords]) -> dict[str, list[Any]]:
    """The answer of a `rollout_func`: one row an episode, in order.

    TRL passes the `episode_*` columns on to reward functions, and leaves a `None` out of the baseline.
    """
    rows = training_rows(episodes, Limits(**limits), main_only=True, refused=REFUSED)
    require_one_baseline(entries_of(rows), "TRL", SAME_MAIN_AGENT)
    warn_of_turn_advantages(rows, "TRL")
    return {
        "prompt_ids": [row.prompt_ids for row in rows],
        "completion_ids": [row.response_ids for row in rows],
        "logprobs": [row.logprobs for row in rows],
        "env_mask": [row.mask for row in rows],
        "episode_reward": [row.reward if row.counts else None for row in rows],
        "episode_status": [row.episode.status for row in rows],
        "episode_stop_reason": [row.episode.stop_reason for row in rows],
        "episode_agent": [row.agent for row in rows],
        "episode_metrics": [row.metrics for row in rows],
        "episode_metadata": [row.metadata for row in rows],
        "left_out_tokens": [row.left_out for row in rows],
    }


def to_trl_rollout(episode: Episode, **limits: Unpack[LimitKeywords]) -> Any:
    """The `Rollout` that `generate_one` returns to `AsyncGRPOTrainer`, with all of the episode's rows."""
    with importing("trl", "to_trl_rollout"):
        from trl.trainer.async_grpo_trainer import Rollout, TurnRecord

    if not isinstance(episode, Episode):
        raise TypeError(f"to_trl_rollout takes one Episode, not a {type(episode).__name__}.")
    rows = training_rows([episode], Limits(**limits), main_only=False, refused=REFUSED_IN_ROLLOUTS)
    if not episode.scored:
        return Rollout(completion=[], completion_ids=[], turns=[])
    require_one_baseline(entries_of(rows), "TRL", ONLY_MAIN)
    warn_of_turn_advantages(rows, "TRL")
    main = rows[-1]
    return Rollout(
        completion=deepcopy(main.trajectory.messages[-1:]),
        completion_ids=list(main.response_ids),
        turns=[
            TurnRecord(
                row.prompt_ids, row.response_ids, row.logprobs, row.mask, row.columns.get(SAMPLING_MASK)
            )
            for row in rows
        ],
        reward=main.reward,
    )
