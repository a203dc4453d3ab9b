"""The samples of slime and of miles."""

from copy import deepcopy
from itertools import accumulate, chain
from typing import Any, Literal, Unpack

import numpy as np

from client_sdk.columns import SAMPLING_MASK, TEACHER_LOGPROBS
from client_sdk.earnings import agent_rewards
from client_sdk.export.baselines import warn_of_turn_advantages
from client_sdk.export.images import Vision, pictures
from client_sdk.export.rows import Episodes, LimitKeywords, Limits, TrainingRow, training_rows
from client_sdk.rewards import last_reply

METADATA_KEY = "episode"
REFUSED = {"slime": {}, "miles": {SAMPLING_MASK.name: "miles scores each token over the whole vocabulary"}}


def to_slime(
    episodes: Episodes,
    *,
    processor: Any = None,
    trainer: Literal["slime", "miles"] = "slime",
    **limits: Unpack[LimitKeywords],
) -> list[dict[str, Any]]:
    """One dict a row, for `Sample.from_dict`. An episode's rows share its `index` and `rollout_id`."""
    if trainer not in REFUSED:
        raise ValueError(f'trainer must be "slime" or "miles", not {trainer!r:.80}')
    rows = training_rows(episodes, Limits(**limits), main_only=False, refused=REFUSED[trainer])
    warn_of_turn_advantages(rows, trainer)
    groups: dict[str, int] = {}
    return [
        {
            "group_index": groups.setdefault(row.episode.group_id, len(groups)),
            "index": row.episode_index,
            "rollout_id": row.episode_index,
            "prompt": deepcopy(row.episode.sample.get("raw_prompt", "")),
            **sample_fields(row, Vision(processor)),
        }
        for row in rows
    ]


def sample_fields(row: TrainingRow, vision: Vision) -> dict[str, Any]:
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
        **_extra_fields(row, vision),
    }


def _extra_fields(row: TrainingRow, vision: Vision) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if inputs := vision.inputs(row):
        fields |= {"multimodal_inputs": {"images": pictures(row)}, "multimodal_train_inputs": inputs}
    if (experts := row.trajectory.routed_experts) is not None:
        fields["rollout_routed_experts"] = experts.astype(np.int32)
    if (sets := row.columns.get(SAMPLING_MASK)) is not None:
        fields["rollout_top_p_token_ids"] = list(chain.from_iterable(sets))
        fields["rollout_top_p_token_offsets"] = list(accumulate(map(len, sets), initial=0))
    if (logprobs := row.columns.get(TEACHER_LOGPROBS)) is not None:
        fields["teacher_log_probs"] = logprobs
    return fields


def _status(row: TrainingRow) -> str:
    if not row.counts:
        return "aborted"
    return "truncated" if row.truncated else "completed"
