"""The samples of slime and of miles."""

from copy import deepcopy
from typing import Any, Unpack

from client_sdk.earnings import agent_rewards
from client_sdk.export.baselines import warn_of_turn_advantages
from client_sdk.export.rows import Episodes, LimitKeywords, Limits, TrainingRow, training_rows
from client_sdk.rewards import last_reply

METADATA_KEY = "episode"


def to_slime(episodes: Episodes, **limits: Unpack[LimitKeywords]) -> list[dict[str, Any]]:
    """One dict a row, for `Sample.from_dict`. An episode's rows share its `index` and `rollout_id`."""
    rows = training_rows(episodes, Limits(**limits), main_only=False)
    warn_of_turn_advantages(rows, "slime")
    groups: dict[str, int] = {}
    return [
        {
            "group_index": groups.setdefault(row.episode.group_id, len(groups)),
            "index": row.episode_index,
            "rollout_id": row.episode_index,
            "prompt": deepcopy(row.episode.sample.get("raw_prompt", "")),
            **sample_fields(row),
        }
        for row in rows
    ]


def sample_fields(row: TrainingRow) -> dict[str, Any]:
    episode = row.episode
    # Under one key, since the trainers give a meaning to some names, such as `raw_reward`.
    metadata = {
        "status": episode.status,
        "stop_reason": episode.stop_reason,
        "agent": row.agent,
        "reward": episode.reward_score,
        "agent_rewards": agent_rewards(episode),
        "error": episode.error,
        "metrics": row.metrics,
        "metadata": row.metadata,
        "left_out_tokens": row.left_out,
    }
    return {
        "tokens": row.ids,
        "response": last_reply(row.trajectory),
        "response_length": len(row.response_ids),
        "loss_mask": row.mask,
        "rollout_log_probs": row.logprobs,
        "reward": row.reward,
        "weight_versions": episode.weight_versions,
        "status": _status(row),
        "remove_sample": not row.counts,
        "metadata": {METADATA_KEY: metadata},
    }


def _status(row: TrainingRow) -> str:
    if not row.counts:
        return "aborted"
    return "truncated" if row.truncated else "completed"
