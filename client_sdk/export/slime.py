"""The samples of slime and of miles."""

from typing import Any, Unpack

from client_sdk.export.rows import Entry, Episodes, LimitKeywords, Limits, entries_of, is_truncated
from client_sdk.records import Trajectory
from client_sdk.rewards import last_reply

METADATA_KEY = "episode"


def to_slime(episodes: Episodes, **limits: Unpack[LimitKeywords]) -> list[dict[str, Any]]:
    """One dict a row, for `Sample.from_dict`. An episode's rows share its `index` and `rollout_id`."""
    entries = entries_of(episodes, Limits(**limits), main_only=False)
    groups: dict[str, int] = {}
    return [
        {
            "group_index": groups.setdefault(entry.episode.group_id, len(groups)),
            "index": index,
            "rollout_id": index,
            "prompt": entry.episode.sample.get("raw_prompt", ""),
            **sample_fields(entry, row),
        }
        for index, entry in enumerate(entries)
        for row in entry.rows
    ]


def sample_fields(entry: Entry, row: Trajectory) -> dict[str, Any]:
    episode = entry.episode
    status = "truncated" if is_truncated(row) else "completed"
    # Under one key, since the trainers give a meaning to some names, such as `raw_reward`.
    metadata = {
        "status": episode.status,
        "error": episode.error,
        "metrics": episode.reward_metrics,
        "metadata": episode.metadata,
        "left_out_tokens": entry.left_out,
    }
    return {
        "tokens": row.prompt_ids + row.response_ids,
        "response": last_reply(row),
        "response_length": len(row.response_ids),
        "loss_mask": list(row.response_mask),
        "rollout_log_probs": list(row.response_logprobs),
        "reward": entry.reward,
        "weight_versions": episode.weight_versions,
        "status": status if episode.scored else "aborted",
        "remove_sample": not episode.scored,
        "metadata": {METADATA_KEY: metadata},
    }
