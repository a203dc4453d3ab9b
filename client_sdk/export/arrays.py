"""Padded numpy arrays, for a training loop of your own."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike, NDArray

from client_sdk.export.rows import Episodes, LimitKeywords, Limits, training_rows

Arrays = dict[str, NDArray[Any]]


def to_arrays(episodes: Episodes, *, pad_token_id: int, **limits: Unpack[LimitKeywords]) -> Arrays:
    """Each row of each scored episode, padded on the right. `loss_mask` and `logprobs` are not shifted."""
    rows = training_rows(episodes, Limits(**limits), main_only=False)
    rows = [row for row in rows if not row.is_placeholder]
    if any(row.advantage is None for row in rows):
        raise ValueError("A scored episode has no advantage. Call Group(episodes).assign_advantages() first.")
    ids = [row.ids for row in rows]
    lengths = np.array([len(row) for row in ids], np.int64)
    width = int(lengths.max(initial=0))
    starts = [len(row.prompt_ids) for row in rows]
    return {
        "input_ids": padded(ids, width, np.int64, fill=require_token_id(pad_token_id)),
        "attention_mask": (np.arange(width) < lengths[:, None]).astype(np.int64),
        "loss_mask": padded([row.mask for row in rows], width, np.int64, starts=starts),
        "logprobs": padded([row.logprobs for row in rows], width, np.float32, starts=starts),
        "rewards": np.array([row.reward for row in rows], np.float32),
        "advantages": np.array([row.advantage for row in rows], np.float32),
        "episode_index": np.array([row.episode_index for row in rows], np.int64),
    }


def padded(
    rows: Sequence[Sequence[float]],
    width: int,
    dtype: DTypeLike,
    *,
    fill: int = 0,
    starts: Sequence[int] | None = None,
) -> NDArray[Any]:
    array = np.full((len(rows), width), fill, dtype)
    for line, row, start in zip(array, rows, starts or [0] * len(rows), strict=True):
        line[start : start + len(row)] = row
    return array


def require_token_id(pad_token_id: int) -> int:
    if not isinstance(pad_token_id, int | np.integer) or pad_token_id < 0:
        raise ValueError(
            f"pad_token_id must be a token id, not {pad_token_id!r}. "
            "If the tokenizer has no pad token, pass its eos_token_id."
        )
    return pad_token_id
