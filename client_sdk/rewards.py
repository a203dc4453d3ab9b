"""From a runner's result to an episode's reward, metrics and metadata."""

import inspect
import json
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from statistics import fmean
from typing import Any

import numpy as np
from msgspec import Struct

from client_sdk.adapters import RewardAdapter
from client_sdk.calling import call
from client_sdk.layouts import for_scorer
from client_sdk.records import Trajectory
from client_sdk.result import TaskResult, finite, is_scalar

RESERVED_KEYS = ("reward", "acc", "finished")
SCORER_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
MAX_METADATA_BYTES = 64 * 1024

Verdict = float | Mapping[str, Any]
Scorer = Callable[..., Verdict | Awaitable[Verdict]]

logger = logging.getLogger(__name__)


class Reward(Struct, frozen=True):
    score: float | None = None
    metrics: dict[str, float] = {}
    components: list[float] = []


def runner_reward(result: TaskResult, adapter: RewardAdapter | None) -> Reward:
    metrics = result.metrics | ({} if result.accuracy is None else {"acc": result.accuracy})
    value = result.reward if adapter is None else adapter.reward(result)
    if value is None:
        return Reward(None, metrics)
    if is_scalar(value):
        return Reward(finite(value, "The adapter's reward"), metrics)
    if isinstance(value, Mapping) or np.ndim(value) != 1 or not np.size(value):
        raise TypeError(f"An adapter gives a number or a flat, non-empty vector, not {value!r:.80}")
    components = [finite(part, "A reward component") for part in np.asarray(value)]
    return Reward(fmean(components), metrics, components)


def require_scorer(scorer: Scorer) -> None:
    """A decorator may supply more, so only the outermost signature counts."""
    if not callable(scorer):
        raise TypeError(f"scorer must be a function, not {scorer!r:.80}")
    try:
        signature = inspect.signature(scorer, follow_wrapped=False)
    except ValueError:
        return  # One that is written in C, such as functools.cache, has none.
    for name, one in signature.parameters.items():
        is_required = one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
        if is_required and name not in SCORER_ARGUMENTS:
            raise TypeError(f"The scorer requires {name!r}, but a scorer gets only {SCORER_ARGUMENTS}.")


def extra_info_of(sample: Mapping[str, Any]) -> Mapping[str, Any]:
    extra_info = sample.get("extra_info") or {}
    if not isinstance(extra_info, Mapping):
        raise TypeError(
            f"A scorer needs the sample's extra_info to be a mapping, not {extra_info!r:.80}. "
            "In CSV and TSV every value is text."
        )
    return extra_info


async def scorer_reward(
    scorer: Scorer, sample: Mapping[str, Any], row: Trajectory, result: TaskResult, reward: Reward
) -> Reward:
    sample = for_scorer(sample)
    extra_info = extra_info_of(sample)
    info = {
        "reward": reward.score,
        "finished": result.finished,
        "metrics": dict(reward.metrics),
        "reward_context": dict(result.extra_info),
    }
    context = {"messages": deepcopy(row.messages), "runner_reward_info": info}
    verdict = await call(
        scorer,
        data_source=sample.get("data_source"),
        solution_str=_answer(row, result.final_turn),
        ground_truth=sample.get("ground_truth"),
        extra_info={**extra_info, **context},
    )
    if not isinstance(verdict, Mapping):
        return Reward(finite(verdict, "The scorer's reward"), {}, reward.components)
    if "score" not in verdict:
        raise ValueError(f'The scorer must give a number or a mapping with "score", not {verdict!r:.80}')
    score = None if verdict["score"] is None else finite(verdict["score"], "The scorer's score")
    return Reward(score, _metrics(verdict), reward.components)


def compute_score(
    data_source: str | None,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> dict[str, Any]:
    """A scorer with verl's signature that passes on the runner's reward and metrics."""
    if not extra_info or "runner_reward_info" not in extra_info:
        raise ValueError('extra_info has no "runner_reward_info": this sample did not come from a runner.')
    info = extra_info["runner_reward_info"]
    return {**info["metrics"], "score": info["reward"]}


def _answer(row: Trajectory, final_turn: str | None) -> str:
    for turn in row.turns:
        if turn.id == final_turn and turn.message_index is not None:
            return row.messages[turn.message_index].get("content") or ""
    return last_reply(row)


def last_reply(row: Trajectory) -> str:
    replies = (message for message in reversed(row.messages) if message["role"] == "assistant")
    return next((reply.get("content") or "" for reply in replies), "")


def metadata_of(result: TaskResult, score: float | None, episode_name: str) -> dict[str, Any]:
    """The result's `extra_info`, if it can be kept, and the three reserved fields that have a value."""
    canonical = zip(RESERVED_KEYS, (score, result.accuracy, result.finished), strict=True)
    extra = {key: value for key, value in result.extra_info.items() if key not in RESERVED_KEYS}
    try:
        extra = _json_copy(extra)
    except (TypeError, ValueError, RecursionError) as error:
        logger.warning("The extra_info of %s is left out of its metadata: %s", episode_name, error)
        extra = {}
    return extra | {key: value for key, value in canonical if value is not None}


def _json_copy(extra: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(extra, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=from_numpy)
    size = len(text.encode())
    if size > MAX_METADATA_BYTES:
        raise ValueError(f"it is {size} bytes of JSON, and the limit is {MAX_METADATA_BYTES}")
    return dict(json.loads(text))


def from_numpy(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON")


def _metrics(verdict: Mapping[str, Any]) -> dict[str, float]:
    return {
        "acc" if name == "accuracy" else str(name): float(value)
        for name, value in verdict.items()
        if name not in ("score", "reward", "finished") and is_scalar(value) and math.isfinite(value)
    }
