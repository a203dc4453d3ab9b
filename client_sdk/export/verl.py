"""What verl takes: TransferQueue records for its default trainer, a `DataProto` for the older one."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from client_sdk.batch import Batch
from client_sdk.episode import Group
from client_sdk.export.arrays import Arrays, padded, require_token_id
from client_sdk.export.rows import (
    Entry,
    Episodes,
    LimitKeywords,
    Limits,
    entries_of,
    episodes_of,
    with_stand_ins,
)
from client_sdk.records import Trajectory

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
    entries, uids = _with_uids(episodes, uids, Limits(**limits), main_only=False)
    groups: dict[str, list[Entry]] = defaultdict(list)
    for uid, entry in zip(uids, entries, strict=True):
        if "_" in uid:
            raise ValueError(f"The uid {uid!r} has an underscore, at which verl splits its keys.")
        groups[uid].append(entry)
    # verl takes the columns from the first row.
    columns = dict.fromkeys(name for entry in entries for name in entry.episode.sample)
    records = QueueRecords([], [], [], {})
    for uid, group in groups.items():
        records.statuses[uid] = "finished" if any(entry.episode.scored for entry in group) else "failure"
        for session, entry in enumerate(trainable(group)):
            own = {"uid": uid, "session_id": session, "global_steps": global_steps}
            for index, row in enumerate(entry.rows):
                records.keys.append(f"{uid}_{session}_{index}")
                records.fields.append(
                    columns | entry.episode.sample | own | _fields(entry, row, global_steps)
                )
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
    entries, uids = _with_uids(episodes, uids, widths, main_only=True)
    columns = {
        "uid": np.array(uids, object),
        "__num_turns__": np.array([num_turns(entry.rows[-1]) for entry in entries], np.int32),
        "episode_metadata": np.array([entry.episode.metadata for entry in entries], object),
        "left_out_tokens": np.array([entry.left_out for entry in entries]),
    }
    metrics = _metric_columns(entries, uids)
    if taken := metrics.keys() & {*columns, "reward"}:
        raise ValueError(f"verl has its own use for the name {min(taken)!r}. Rename that reward metric.")
    arrays = _padded_rows(entries, widths, require_token_id(pad_token_id))
    tensors = {name: _tensor(array) for name, array in arrays.items()}
    return DataProto.from_dict(tensors, columns | metrics, meta_info={"reward_extra_keys": list(metrics)})


def trainable(group: list[Entry]) -> list[Entry]:
    """Unscored episodes give no rows. One that they leave alone is masked: verl would give it baseline 0."""
    alone = sum(entry.episode.scored for entry in group) == 1 < len(group)
    kept = [entry if entry.episode.scored else structs.replace(entry, rows=[]) for entry in group]
    if not alone:
        return kept
    logger.warning("A group has one scored episode of %d, so its tokens are masked.", len(group))
    return [_masked(entry) for entry in kept]


def num_turns(row: Trajectory) -> int:
    """verl counts what comes before each reply as a turn too."""
    return 2 * row.num_turns


def extra_fields(entry: Entry, global_steps: int) -> dict[str, Any]:
    return {
        "reward_extra_info": dict(entry.episode.reward_metrics),
        "episode_metadata": entry.episode.metadata,
        "left_out_tokens": entry.left_out,
        **_versions(global_steps),
    }


def _versions(global_steps: int) -> dict[str, int]:
    """verl does not tell SGLang its step, so both are the weights that the step began with."""
    return dict.fromkeys(("min_global_steps", "max_global_steps"), max(int(global_steps) - 1, 0))


def _with_uids(
    source: Episodes, uids: Sequence[str] | None, limits: Limits, *, main_only: bool
) -> tuple[list[Entry], list[str]]:
    episodes = episodes_of(source)
    given = [episode.sample.get("uid", episode.group_id) for episode in episodes] if uids is None else uids
    names = [str(uid) for uid in given]
    whole = source if isinstance(source, Batch | Group) else episodes
    return entries_of(whole, limits, main_only=main_only, groups=names), names


def _masked(entry: Entry) -> Entry:
    rows = [structs.replace(row, response_mask=[0] * len(row.response_ids)) for row in entry.rows]
    left_out = entry.left_out + sum(row.response_mask.count(1) for row in entry.rows)
    return structs.replace(entry, rows=rows, left_out=left_out)


def _fields(entry: Entry, row: Trajectory, global_steps: int) -> dict[str, Any]:
    prompt, response = np.array(row.prompt_ids, np.int64), np.array(row.response_ids, np.int64)
    mask = np.array(row.response_mask, np.int64)
    scores = np.zeros(len(response), np.float32)
    scores[-1] = entry.reward
    arrays: Arrays = {
        "prompts": prompt,
        "responses": response,
        "response_mask": mask,
        "loss_mask": mask,
        "input_ids": np.concatenate([prompt, response]),
        "position_ids": np.arange(len(prompt) + len(response), dtype=np.int64),
        "rollout_log_probs": np.array(row.response_logprobs, np.float32),
        "rm_scores": scores,
    }
    return {name: _tensor(array) for name, array in arrays.items()} | {
        "num_turns": num_turns(row),
        "multi_modal_inputs": {},
        "extra_fields": extra_fields(entry, global_steps),
    }


def _tags(row: Trajectory, global_steps: int) -> dict[str, Any]:
    prompt, response = len(row.prompt_ids), len(row.response_ids)
    lengths = {"prompt_len": prompt, "response_len": response, "seq_len": prompt + response}
    return {"status": "success", **lengths, "global_steps": int(global_steps), **_versions(global_steps)}


def _padded_rows(entries: list[Entry], limits: Limits, pad: int) -> Arrays:
    rows = [entry.rows[-1] for entry in entries]
    prompt_lengths = np.array([len(row.prompt_ids) for row in rows])
    response_lengths = np.array([len(row.response_ids) for row in rows])
    left = limits.max_prompt_length or int(prompt_lengths.max())
    right = limits.max_response_length or int(response_lengths.max())
    starts = left - prompt_lengths
    prompts = padded([row.prompt_ids for row in rows], left, np.int64, fill=pad, starts=starts.tolist())
    responses = padded([row.response_ids for row in rows], right, np.int64, fill=pad)
    places = np.arange(left + right)
    attention = ((places >= starts[:, None]) & (places < left + response_lengths[:, None])).astype(np.int64)
    scores = np.zeros((len(rows), right), np.float32)
    scores[np.arange(len(rows)), response_lengths - 1] = [entry.reward for entry in entries]
    return {
        "prompts": prompts,
        "responses": responses,
        "response_mask": padded([row.response_mask for row in rows], right, np.int64),
        "rollout_log_probs": padded([row.response_logprobs for row in rows], right, np.float32),
        "rm_scores": scores,
        "input_ids": np.concatenate([prompts, responses], axis=1),
        "attention_mask": attention,
        "position_ids": (attention.cumsum(axis=1) - 1).clip(min=0),
    }


def _metric_columns(entries: list[Entry], uids: list[str]) -> Arrays:
    """Every row must have every metric, so a missing one is filled in as a missing reward is."""
    metrics = [entry.episode.reward_metrics for entry in entries]
    names = sorted({name for found in metrics for name in found})
    return {name: np.array(with_stand_ins([found.get(name) for found in metrics], uids)) for name in names}


def _tensor(array: NDArray[Any]) -> Any:
    import torch

    return torch.from_numpy(array)
