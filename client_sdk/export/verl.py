"""What verl takes: TransferQueue records for its default trainer, a `DataProto` for the older one."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Unpack

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from client_sdk.batch import Batch
from client_sdk.columns import MASK
from client_sdk.episode import Group
from client_sdk.export.arrays import Arrays, padded, require_token_id
from client_sdk.export.rows import (
    Episodes,
    LimitKeywords,
    Limits,
    TrainingRow,
    by_episode,
    episodes_of,
    training_rows,
    with_stand_ins,
)

logger = logging.getLogger(__name__)


class QueueRecords(Struct):
    """`keys`, `fields` and `tags` have one item a row. `statuses` maps each uid to its group's tag."""

    keys: list[str]
    fields: list[dict[str, Any]]
    tags: list[dict[str, Any]]
    statuses: dict[str, str]

    def put(self, partition_id: str = "train") -> None:
        """Rows go first: the trainer takes a group as soon as it has a status."""
        import transfer_queue
        from verl.utils.tensordict_utils import list_of_dict_to_tensordict

        if self.keys:
            fields = list_of_dict_to_tensordict(self.fields)
            transfer_queue.kv_batch_put(self.keys, partition_id, fields=fields, tags=self.tags)
        tags = [{"status": status} for status in self.statuses.values()]
        transfer_queue.kv_batch_put(list(self.statuses), partition_id, tags=tags)


def to_verl_queue(
    episodes: Episodes,
    *,
    global_steps: int,
    uids: Sequence[str] | None = None,
    **limits: Unpack[LimitKeywords],
) -> QueueRecords:
    """All rows of the scored episodes. `global_steps` is the step at which the trainer sent the prompts.

    An episode's uid is its item in `uids`, else its sample's `uid`, else its `group_id`.
    """
    rows, uids = _with_uids(episodes, uids, Limits(**limits), main_only=False)
    groups: dict[str, list[TrainingRow]] = defaultdict(list)
    for row in rows:
        groups[uids[row.episode_index]].append(row)
    # verl takes the data set's keys from the first row.
    blank_sample = dict.fromkeys(name for row in rows for name in row.episode.sample)
    records = QueueRecords([], [], [], {})
    for uid, group in groups.items():
        if "_" in uid:
            raise ValueError(f"The uid {uid!r} has an underscore, at which verl splits its keys.")
        records.statuses[uid] = "finished" if any(row.episode.scored for row in group) else "failure"
        for session, episode_rows in enumerate(trainable(group)):
            own = {"uid": uid, "session_id": session, "global_steps": global_steps}
            for index, row in enumerate(episode_rows):
                # One value at a time, since a data set may have the same prompt under two keys.
                sample = {name: deepcopy(value) for name, value in row.episode.sample.items()}
                records.keys.append(f"{uid}_{session}_{index}")
                records.fields.append(blank_sample | sample | own | _fields(row, global_steps))
                records.tags.append(_tags(row, global_steps))
    return records


def to_verl(
    episodes: Episodes,
    *,
    pad_token_id: int,
    uids: Sequence[str] | None = None,
    **limits: Unpack[LimitKeywords],
) -> Any:
    """A `DataProto` with one row an episode, in order, padded to the limits or else to the longest row."""
    from verl import DataProto

    widths = Limits(**limits)
    rows, uids = _with_uids(episodes, uids, widths, main_only=True)
    columns = {
        "uid": np.array(uids, object),
        "__num_turns__": np.array([num_turns(row) for row in rows], np.int32),
        "episode_metadata": np.array([row.metadata for row in rows], object),
        "left_out_tokens": np.array([row.left_out for row in rows]),
    }
    metrics = _metric_columns(rows, uids)
    if taken := metrics.keys() & {*columns, "reward"}:
        raise ValueError(f"verl has its own use for the name {min(taken)!r}. Rename that reward metric.")
    arrays = _padded_rows(rows, widths, require_token_id(pad_token_id))
    tensors = {name: _tensor(array) for name, array in arrays.items()}
    return DataProto.from_dict(tensors, columns | metrics, meta_info={"reward_extra_keys": list(metrics)})


def trainable(group: list[TrainingRow]) -> list[list[TrainingRow]]:
    """The rows of each episode.

    Unscored episodes give none. One that they leave alone is masked: verl would give it baseline 0.
    """
    episodes = [[row for row in rows if row.episode.scored] for rows in by_episode(group)]
    scored = [rows for rows in episodes if rows]
    if len(scored) == 1 and len(episodes) > 1:
        logger.warning("A group has one scored episode of %d, so its tokens are masked.", len(episodes))
        return [_masked(rows) for rows in episodes]
    return episodes


def num_turns(row: TrainingRow) -> int:
    """verl counts what comes before each reply as a turn too."""
    return 2 * row.trajectory.num_turns


def extra_fields(row: TrainingRow, global_steps: int) -> dict[str, Any]:
    return {
        "reward_extra_info": row.metrics,
        "episode_metadata": row.metadata,
        "left_out_tokens": row.left_out,
        **_versions(global_steps),
    }


def _versions(global_steps: int) -> dict[str, int]:
    """verl does not tell SGLang its step, so both are the weights that the step began with."""
    return dict.fromkeys(("min_global_steps", "max_global_steps"), max(int(global_steps) - 1, 0))


def _with_uids(
    source: Episodes, uids: Sequence[str] | None, limits: Limits, *, main_only: bool
) -> tuple[list[TrainingRow], list[str]]:
    episodes = episodes_of(source)
    if uids is None:
        uids = [episode.sample.get("uid", episode.group_id) for episode in episodes]
    names = [str(uid) for uid in uids]
    whole = source if isinstance(source, Batch | Group) else episodes
    return training_rows(whole, limits, main_only=main_only, groups=names), names


def _masked(rows: list[TrainingRow]) -> list[TrainingRow]:
    trained = sum(row.mask.count(1) for row in rows)
    return [
        structs.replace(
            row, columns=row.columns | {MASK: MASK.blank(len(row.mask))}, left_out=row.left_out + trained
        )
        for row in rows
    ]


def _fields(row: TrainingRow, global_steps: int) -> dict[str, Any]:
    prompt = np.array(row.prompt_ids, np.int64)
    response = np.array(row.response_ids, np.int64)
    mask = np.array(row.mask, np.int64)
    arrays: Arrays = {
        "prompts": prompt,
        "responses": response,
        "response_mask": mask,
        "loss_mask": mask.copy(),
        "input_ids": np.concatenate([prompt, response]),
        "position_ids": np.arange(len(prompt) + len(response), dtype=np.int64),
        "rollout_log_probs": np.array(row.logprobs, np.float32),
        "rm_scores": _scores(row, len(response)),
    }
    return {name: _tensor(array) for name, array in arrays.items()} | {
        "num_turns": num_turns(row),
        "multi_modal_inputs": {},
        "extra_fields": extra_fields(row, global_steps),
    }


def _scores(row: TrainingRow, width: int) -> NDArray[np.float32]:
    scores = np.zeros(width, np.float32)
    for position, reward in row.token_rewards.items():
        scores[position] = reward
    return scores


def _tags(row: TrainingRow, global_steps: int) -> dict[str, Any]:
    prompt, response = len(row.prompt_ids), len(row.response_ids)
    lengths = {"prompt_len": prompt, "response_len": response, "seq_len": prompt + response}
    return {"status": "success", **lengths, "global_steps": int(global_steps), **_versions(global_steps)}


def _padded_rows(rows: list[TrainingRow], limits: Limits, pad: int) -> Arrays:
    prompt_lengths = np.array([len(row.prompt_ids) for row in rows])
    response_lengths = np.array([len(row.response_ids) for row in rows])
    left = limits.max_prompt_length or int(prompt_lengths.max())
    right = limits.max_response_length or int(response_lengths.max())
    starts = left - prompt_lengths
    prompts = padded([row.prompt_ids for row in rows], left, np.int64, fill=pad, starts=starts.tolist())
    responses = padded([row.response_ids for row in rows], right, np.int64, fill=pad)
    places = np.arange(left + right)
    attention = ((places >= starts[:, None]) & (places < left + response_lengths[:, None])).astype(np.int64)
    return {
        "prompts": prompts,
        "responses": responses,
        "response_mask": padded([row.mask for row in rows], right, np.int64),
        "rollout_log_probs": padded([row.logprobs for row in rows], right, np.float32),
        "rm_scores": np.stack([_scores(row, right) for row in rows]),
        "input_ids": np.concatenate([prompts, responses], axis=1),
        "attention_mask": attention,
        "position_ids": (attention.cumsum(axis=1) - 1).clip(min=0),
    }


def _metric_columns(rows: list[TrainingRow], uids: list[str]) -> Arrays:
    """Every row must have every metric, so a missing one is filled in as a missing reward is."""
    metrics = [row.episode.reward_metrics for row in rows]
    names = sorted({name for found in metrics for name in found})
    return {name: np.array(with_stand_ins([found.get(name) for found in metrics], uids)) for name in names}


def _tensor(array: NDArray[Any]) -> Any:
    import torch

    return torch.from_numpy(array)
