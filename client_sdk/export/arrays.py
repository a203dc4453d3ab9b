"""Padded numpy arrays, for a training loop of your own."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike, NDArray

from client_sdk.columns import SAMPLING_MASK, TEACHER_LOGPROBS
from client_sdk.export.images import Vision, image_flags
from client_sdk.export.rows import Episodes, LimitKeywords, Limits, TrainingRow, training_rows
from client_sdk.records import Sampling

Arrays = dict[str, NDArray[Any]]

GREEDY_BELOW = 1e-6
"""The temperature under which SGLang picks the likeliest token."""


def to_arrays(
    episodes: Episodes,
    *,
    pad_token_id: int,
    agents: Sequence[str] | None = None,
    processor: Any = None,
    **limits: Unpack[LimitKeywords],
) -> Arrays:
    """Each trained row of each scored episode, padded on the right. No array is shifted.

    `agent_index` is a place in `agents`, by default the rows' agents in alphabetical order, or -1 for none.
    A sampled token is of `episodes[episode_index].trajectories[row_index].turns[turn_index]`, and its logprob
    is that of the logits divided by its item in `temperatures`. Other tokens have -1 and 1 there.
    With the model's `processor`, images also come as its arrays, such as `pixel_values`.
    """
    rows = training_rows(episodes, Limits(**limits), main_only=False)
    return arrays_of(rows, pad_token_id, agents, processor)


def arrays_of(
    rows: list[TrainingRow], pad_token_id: int, agents: Sequence[str] | None, processor: Any = None
) -> Arrays:
    rows = [row for row in rows if not row.is_placeholder]
    if any(row.advantage is None for row in rows):
        raise ValueError("A scored episode has no advantage. Call Group(episodes).assign_advantages() first.")
    ids = [row.ids for row in rows]
    lengths = np.array([len(row) for row in ids], np.int64)
    width = int(lengths.max(initial=0))
    starts = [len(row.prompt_ids) for row in rows]
    mask = padded([row.mask for row in rows], width, np.int64, starts=starts)
    return {
        "input_ids": padded(ids, width, np.int64, fill=require_token_id(pad_token_id)),
        "attention_mask": (np.arange(width) < lengths[:, None]).astype(np.int64),
        "loss_mask": mask,
        "logprobs": padded([row.logprobs for row in rows], width, np.float32, starts=starts),
        "rewards": np.array([row.reward for row in rows], np.float32),
        "advantages": np.array([row.advantage for row in rows], np.float32),
        "episode_index": np.array([row.episode_index for row in rows], np.int64),
        "agent_index": _agent_index(rows, agents),
        "token_rewards": reward_array(rows, width, starts),
        "token_advantages": _token_advantages(rows, mask),
        "row_index": np.array([row.row_index for row in rows], np.int64),
        **_turn_arrays(rows, width),
        **_extra_arrays(rows, width, starts),
        **_image_arrays(rows, width, processor),
    }


def reward_array(
    rows: list[TrainingRow], width: int, starts: Sequence[int] | None = None
) -> NDArray[np.float32]:
    array = np.zeros((len(rows), width), np.float32)
    for line, row, start in zip(array, rows, starts or [0] * len(rows), strict=True):
        for position, reward in row.token_rewards.items():
            line[start + position] = reward
    return array


def padded(
    rows: Sequence[Any],
    width: int,
    dtype: DTypeLike,
    *,
    fill: int = 0,
    starts: Sequence[int] | None = None,
) -> NDArray[Any]:
    """A token's item is a number, or an array whose shape is the same in all rows."""
    item_shape = np.shape(rows[0][:1])[1:] if rows else ()
    array = np.full((len(rows), width, *item_shape), fill, dtype)
    for line, row, start in zip(array, rows, starts or [0] * len(rows), strict=True):
        line[start : start + len(row)] = row
    return array


def objects(items: Sequence[Any]) -> NDArray[np.object_]:
    """`np.array` would make a further axis of lists that have one length."""
    return np.fromiter(items, object, len(items))


def require_token_id(pad_token_id: int) -> int:
    if not isinstance(pad_token_id, int | np.integer) or pad_token_id < 0:
        raise ValueError(
            f"pad_token_id must be a token id, not {pad_token_id!r}. "
            "If the tokenizer has no pad token, pass its eos_token_id."
        )
    return pad_token_id


def _extra_arrays(rows: list[TrainingRow], width: int, starts: list[int]) -> Arrays:
    arrays: Arrays = {}
    if experts := [found for row in rows if (found := row.trajectory.routed_experts) is not None]:
        signed = np.result_type(np.int8, *{found.dtype for found in experts})
        arrays["routed_experts"] = padded(experts, width, signed, fill=-1)
    if logprobs := [row.columns[TEACHER_LOGPROBS] for row in rows if TEACHER_LOGPROBS in row.columns]:
        arrays["teacher_logprobs"] = padded(logprobs, width, np.float32, starts=starts)
    if masks := [row.columns[SAMPLING_MASK] for row in rows if SAMPLING_MASK in row.columns]:
        # Flat, since one large set would make every token's as wide.
        sizes = padded([list(map(len, sets)) for sets in masks], width, np.int64, starts=starts)
        arrays["sampling_mask_sizes"] = sizes
        arrays["sampling_mask_ids"] = np.fromiter(chain.from_iterable(chain.from_iterable(masks)), np.int64)
    return arrays


def _image_arrays(rows: list[TrainingRow], width: int, processor: Any) -> Arrays:
    if not any(row.trajectory.images for row in rows):
        return {}
    arrays = {
        "images": objects([list(row.trajectory.images) for row in rows]),
        "mm_token_type_ids": padded([image_flags(row) for row in rows], width, np.int64),
    }
    if processor is None:
        return arrays
    inputs = [found for row in rows if (found := Vision(processor).inputs(row))]
    return arrays | {name: np.concatenate([found[name].numpy() for found in inputs]) for name in inputs[0]}


def _token_advantages(rows: list[TrainingRow], mask: NDArray[Any]) -> NDArray[np.float32]:
    array = np.zeros(mask.shape, np.float32)
    for line, row in zip(array, rows, strict=True):
        response = line[len(row.prompt_ids) :]
        response[:] = row.advantage
        for turn in row.trajectory.turns:
            if turn.advantage is not None:
                response[turn.start : turn.end] = turn.advantage
    array[mask == 0] = 0
    return array


def _turn_arrays(rows: list[TrainingRow], width: int) -> Arrays:
    temperatures = np.ones((len(rows), width), np.float32)
    turn_index = np.full((len(rows), width), -1, np.int64)
    for line, row in enumerate(rows):
        start, length = len(row.prompt_ids), len(row.response_ids)
        for index, turn in enumerate(row.trajectory.turns):
            # A limit may have cut the row, and what follows is padding.
            sampled = slice(start + turn.start, start + min(turn.end, length))
            temperatures[line, sampled] = _temperature_of_logprobs(turn.sampling)
            turn_index[line, sampled] = index
    return {"temperatures": temperatures, "turn_index": turn_index}


def _temperature_of_logprobs(sampling: Sampling) -> float:
    """Every engine reports those of a greedy turn at 1."""
    if sampling.temperature is None or sampling.temperature < GREEDY_BELOW:
        return 1.0
    return sampling.temperature


def _agent_index(rows: list[TrainingRow], agents: Sequence[str] | None) -> NDArray[np.int64]:
    found = sorted({row.agent for row in rows if row.agent is not None})
    if isinstance(agents, str):
        raise TypeError(f"agents must be a list of names, not the string {agents!r:.80}")
    names = found if agents is None else list(agents)
    if missing := set(found) - set(names):
        raise ValueError(f"A row is of the agent {min(missing)!r}, which is not in agents={names!r:.200}")
    return np.array([-1 if row.agent is None else names.index(row.agent) for row in rows], np.int64)
