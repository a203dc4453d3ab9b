"""What verl takes: TransferQueue records for its default trainer, a `DataProto` for the older one."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from statistics import mean
from typing import Any, Unpack

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from client_sdk.batch import Batch
from client_sdk.episode import Group
from client_sdk.export.arrays import Arrays, objects, padded, require_token_id, reward_array
from client_sdk.export.baselines import mask_lone, warn_of_turn_advantages
from client_sdk.export.images import Vision
from client_sdk.export.libraries import importing
from client_sdk.export.rows import (
    Episodes,
    LimitKeywords,
    Limits,
    TrainingRow,
    by_episode,
    episodes_of,
    training_rows,
)
from client_sdk.export.verl_extras import (
    OWN_PROCESSOR,
    REFUSED,
    has_rope,
    multi_modal_inputs,
    position_ids,
    token_arrays,
)


class QueueRecords(Struct):
    """`keys`, `fields` and `tags` have one item a row. `statuses` maps each uid to its group's tag."""

    keys: list[str]
    fields: list[dict[str, Any]]
    tags: list[dict[str, Any]]
    statuses: dict[str, str]

    def put(self, partition_id: str = "train") -> None:
        """Rows go first: the trainer takes a group as soon as it has a status."""
        with importing("transfer_queue", "Putting records in verl's queue"):
            import transfer_queue
            from verl.utils.tensordict_utils import list_of_dict_to_tensordict

        if self.keys:
            fields = list_of_dict_to_tensordict(self.fields)
            transfer_queue.kv_batch_put(self.keys, partition_id, fields=fields, tags=self.tags)
        if self.statuses:
            tags = [{"status": status} for status in self.statuses.values()]
            transfer_queue.kv_batch_put(list(self.statuses), partition_id, tags=tags)


def to_verl_queue(
    episodes: Episodes,
    *,
    global_steps: int,
    uids: Sequence[str] | None = None,
    processor: Any = None,
    **limits: Unpack[LimitKeywords],
) -> QueueRecords:
    """All rows of the scored episodes. `global_steps` is the step at which the trainer sent the prompts.

    An episode's uid is its item in `uids`, else its sample's `uid`, else its `group_id`. A vision model needs
    verl's `processor`, even for rows without images.
    """
    rows, uids = _with_uids(episodes, uids, Limits(**limits), main_only=False)
    groups: dict[str, list[TrainingRow]] = defaultdict(list)
    for row in rows:
        groups[uids[row.episode_index]].append(row)
    # verl takes the data set's keys from the first row.
    blank_sample = dict.fromkeys(name for row in rows for name in row.episode.sample)
    records, vision = QueueRecords([], [], [], {}), Vision(processor, OWN_PROCESSOR)
    for uid, group in groups.items():
        if "_" in uid:
            raise ValueError(f"The uid {uid!r} has an underscore, at which verl splits its keys.")
        records.statuses[uid] = "finished" if any(row.counts for row in group) else "failure"
        for session, session_rows in enumerate(sessions_of(group)):
            add_session(records, session_rows, session, global_steps, blank_sample, vision)
    return records


def to_verl(
    episodes: Episodes,
    *,
    pad_token_id: int,
    uids: Sequence[str] | None = None,
    processor: Any = None,
    **limits: Unpack[LimitKeywords],
) -> Any:
    """A `DataProto` with one row an episode, in order, padded to the limits or else to the longest row."""
    with importing("verl", "to_verl"):
        from verl import DataProto

    widths = Limits(**limits)
    rows, uids = _with_uids(episodes, uids, widths, main_only=True)
    rows = mask_lone(rows, stand_ins=True)
    columns = {
        "uid": np.array([_baseline_uid(row) for row in rows], object),
        "__num_turns__": np.array([num_turns(row) for row in rows], np.int32),
        "episode_metadata": np.array([row.metadata for row in rows], object),
        "episode_stop_reason": np.array([row.episode.stop_reason for row in rows], object),
        "episode_agent": np.array([row.agent for row in rows], object),
        "left_out_tokens": np.array([row.left_out for row in rows]),
    }
    vision = Vision(processor, OWN_PROCESSOR)
    inputs = [multi_modal_inputs(row, vision) for row in rows]
    if processor is not None:
        columns["multi_modal_inputs"] = objects(inputs)
    metrics = _metric_columns(rows, uids)
    if taken := metrics.keys() & {*columns, "reward"}:
        raise ValueError(f"verl has its own use for the name {min(taken)!r}. Rename that reward metric.")
    arrays = _padded_rows(rows, widths, require_token_id(pad_token_id))
    if has_rope(vision):
        positions = [position_ids(row, found, vision).T for row, found in zip(rows, inputs, strict=True)]
        arrays["position_ids"] = _padded_positions(positions, arrays["attention_mask"])
    tensors = {name: _tensor(array) for name, array in arrays.items()}
    return DataProto.from_dict(tensors, columns | metrics, meta_info={"reward_extra_keys": list(metrics)})


def sessions_of(group: list[TrainingRow]) -> list[list[TrainingRow]]:
    """The rows of each of verl's sessions, which share one advantage.

    First comes one for each episode, which is empty if that is unscored. Where agents have their own
    baselines, that holds the rows at the first, and each other baseline has as many sessions again.
    """
    episodes = by_episode(mask_lone(group, stand_ins=False))
    baselines = dict.fromkeys(row.baseline for rows in episodes for row in reversed(rows))
    return [
        [row for row in rows if row.counts and row.baseline == baseline]
        for baseline in baselines
        for rows in episodes
    ]


def add_session(
    records: QueueRecords,
    rows: list[TrainingRow],
    session: int,
    global_steps: int,
    defaults: dict[str, Any],
    vision: Vision,
) -> None:
    for index, row in enumerate(rows):
        # One value at a time, since a data set may have the same prompt under two keys.
        sample = {name: deepcopy(value) for name, value in (defaults | row.episode.sample).items()}
        own = {"uid": _baseline_uid(row), "session_id": session, "global_steps": global_steps}
        records.keys.append(f"{row.group}_{session}_{index}")
        records.fields.append(sample | own | _fields(row, global_steps, vision))
        records.tags.append(_tags(row, global_steps))


def scores(row: TrainingRow) -> NDArray[np.float32]:
    return reward_array([row], len(row.response_ids)).reshape(-1)


def num_turns(row: TrainingRow) -> int:
    """verl counts what comes before each reply as a turn too."""
    return 2 * row.trajectory.num_turns


def extra_fields(row: TrainingRow, global_steps: int) -> dict[str, Any]:
    return {
        "reward_extra_info": row.metrics,
        "episode_metadata": row.metadata,
        "episode_stop_reason": row.episode.stop_reason,
        "episode_agent": row.agent,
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
    rows = training_rows(whole, limits, main_only=main_only, groups=names, refused=REFUSED)
    warn_of_turn_advantages(rows, "verl")
    return rows, names


def _baseline_uid(row: TrainingRow) -> str:
    """verl finds a group's rows by their keys, but takes its baselines by this field."""
    if row.baseline is None:
        return str(row.group)
    return f"{row.group}/{row.baseline}"


def _fields(row: TrainingRow, global_steps: int, vision: Vision) -> dict[str, Any]:
    inputs = multi_modal_inputs(row, vision)
    prompt = np.array(row.prompt_ids, np.int64)
    response = np.array(row.response_ids, np.int64)
    mask = np.array(row.mask, np.int64)
    arrays: Arrays = {
        "prompts": prompt,
        "responses": response,
        "response_mask": mask,
        "loss_mask": mask.copy(),
        "input_ids": np.concatenate([prompt, response]),
        "position_ids": position_ids(row, inputs, vision),
        "rollout_log_probs": np.array(row.logprobs, np.float32),
        "rm_scores": scores(row),
        **token_arrays(row),
    }
    return {name: _tensor(array) for name, array in arrays.items()} | {
        "num_turns": num_turns(row),
        "multi_modal_inputs": inputs,
        "extra_fields": extra_fields(row, global_steps),
    }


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
    extras = [token_arrays(row) for row in rows]
    return {
        name: padded(
            [found[name] for found in extras],
            left + right,
            first.dtype,
            fill=pad if name == "teacher_ids" else 0,
            starts=starts.tolist(),
        )
        for name, first in extras[0].items()
    } | {
        "prompts": prompts,
        "responses": responses,
        "response_mask": padded([row.mask for row in rows], right, np.int64),
        "rollout_log_probs": padded([row.logprobs for row in rows], right, np.float32),
        "rm_scores": reward_array(rows, right),
        "input_ids": np.concatenate([prompts, responses], axis=1),
        "attention_mask": attention,
        "position_ids": (attention.cumsum(axis=1) - 1).clip(min=0),
    }


def _padded_positions(positions: list[NDArray[np.int64]], attention: NDArray[np.int64]) -> NDArray[np.int64]:
    """From [tokens, 4] for each row to [rows, 4, width]. As in verl, the text's padding is 1."""
    array = padded(positions, attention.shape[1], np.int64, starts=attention.argmax(axis=1).tolist())
    array[attention == 0, 0] = 1
    return np.ascontiguousarray(array.transpose(0, 2, 1))


def _metric_columns(rows: list[TrainingRow], uids: list[str]) -> Arrays:
    """Every row must have every metric, so a missing one is filled in as a missing reward is."""
    metrics = [row.episode.reward_metrics for row in rows]
    names = sorted({name for found in metrics for name in found})
    return {name: np.array(_with_stand_ins([found.get(name) for found in metrics], uids)) for name in names}


def _with_stand_ins(values: Sequence[float | None], groups: Sequence[str]) -> list[float]:
    """Each missing value becomes the mean of its group's others, or 0 when there are none."""
    known: dict[str, list[float]] = defaultdict(list)
    for value, group in zip(values, groups, strict=True):
        if value is not None:
            known[group].append(value)
    # Unlike `fmean`, this is exact, so a group of equal rewards does not come to look mixed.
    means = {group: mean(found) for group, found in known.items()}
    pairs = zip(values, groups, strict=True)
    return [means.get(group, 0.0) if value is None else value for value, group in pairs]


def _tensor(array: NDArray[Any]) -> Any:
    with importing("torch", "An export to verl"):
        import torch

    return torch.from_numpy(array)
