"""What a SkyRL generator returns."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Unpack

from client_sdk.columns import SAMPLING_MASK, TEACHER_LOGPROBS
from client_sdk.export.baselines import (
    ONLY_MAIN,
    SAME_MAIN_AGENT,
    entries_of,
    mask_lone,
    require_one_baseline,
    warn_of_turn_advantages,
)
from client_sdk.export.images import GRID, Vision
from client_sdk.export.libraries import importing
from client_sdk.export.rows import Episodes, LimitKeywords, Limits, TrainingRow, training_rows
from client_sdk.summary import summarize

REFUSED = {
    SAMPLING_MASK.name: "SkyRL scores each token over the whole vocabulary",
    TEACHER_LOGPROBS.name: "SkyRL's generators return none: its teacher is the trainer's reference model",
}
EXPERTS_KEY = "rollout_expert_indices"
BLANK_SIZE = (64, 64)


@dataclass(frozen=True)
class TrajectoryID:
    """Has the shape of SkyRL's class, so that the export need not import SkyRL."""

    instance_id: str
    repetition_id: int

    def to_string(self) -> str:
        return f"{self.instance_id}_{self.repetition_id}"


def to_skyrl(
    episodes: Episodes,
    *,
    trajectory_ids: Sequence[Any] | None = None,
    step_wise: bool = False,
    token_rewards: bool | None = None,
    processor: Any = None,
    **limits: Unpack[LimitKeywords],
) -> dict[str, Any]:
    """A `GeneratorOutput`: one row an episode, or all rows if `step_wise`.

    `trajectory_ids` are those of the generator's input, one for each episode. They say what the groups are.
    `token_rewards` gives a list for each row and not a number. By default it does so if a turn has a reward.
    With the model's `processor`, every row gets `pixel_values`, if only those of a blank image.
    """
    groups = None if trajectory_ids is None else [name.instance_id for name in trajectory_ids]
    rows = training_rows(episodes, Limits(**limits), main_only=not step_wise, groups=groups, refused=REFUSED)
    warn_of_turn_advantages(rows, "SkyRL")
    if not step_wise:
        require_one_baseline(entries_of(rows), "SkyRL", SAME_MAIN_AGENT)
    elif trajectory_ids is not None:
        # Its trainer asserts that there is one instance id for each of its prompts.
        require_one_baseline(entries_of(rows), "SkyRL's trainer", ONLY_MAIN)
    rows = mask_lone(rows, stand_ins=True)
    last_rows = [row for row in rows if row.is_last]
    if trajectory_ids is None:
        rows = _by_instance(rows)
        names = [TrajectoryID(_instance_id(row), row.episode.repeat_index) for row in rows]
    else:
        names = [deepcopy(trajectory_ids[row.episode_index]) for row in rows]
    if token_rewards is None:
        token_rewards = any(turn.reward is not None for row in rows for turn in row.trajectory.turns)
    metrics = summarize(row.episode for row in last_rows)
    metrics["tokens/left_out"] = sum(row.left_out for row in last_rows)
    extras = _image_fields(rows, Vision(processor))
    if experts := [found.tolist() for row in rows if (found := row.trajectory.routed_experts) is not None]:
        extras[EXPERTS_KEY] = experts
    return extras | {
        "prompt_token_ids": [row.prompt_ids for row in rows],
        "response_ids": [row.response_ids for row in rows],
        "loss_masks": [row.mask for row in rows],
        "rollout_logprobs": [row.logprobs for row in rows],
        "rewards": [_reward_list(row) if token_rewards else row.reward for row in rows],
        # A placeholder says "stop": SkyRL can zero any other row's reward, which would move the baseline.
        "stop_reasons": ["length" if row.truncated else "stop" for row in rows],
        "trajectory_ids": names,
        "is_last_step": _last_steps(rows) if step_wise else None,
        "env_metrics": [_labels(row) | row.metadata | row.metrics for row in rows],
        "rollout_metrics": {f"gateway/{name}": value for name, value in metrics.items()},
    }


def _image_fields(rows: list[TrainingRow], vision: Vision) -> dict[str, Any]:
    if vision.processor is not None and not hasattr(vision.processor, "image_token_id"):
        raise TypeError(f"to_skyrl needs the model's whole processor. {vision.way_out}.")
    inputs = [vision.inputs(row) for row in rows]
    if vision.processor is None:
        return {}
    inputs = [found or _add_blank_image(row, vision) for row, found in zip(rows, inputs, strict=True)]
    return {name: [found[name] for found in inputs] for name in ("pixel_values", GRID)}


def _add_blank_image(row: TrainingRow, vision: Vision) -> dict[str, Any]:
    """SkyRL needs an image in every row. One that follows the last token changes no logprob."""
    with importing("pillow", "Exporting images"):
        from PIL import Image

    inputs = vision.tensors([Image.new("RGB", BLANK_SIZE)])
    (count,) = vision.token_counts(inputs)
    row.response_ids += [vision.processor.image_token_id] * count
    for column, items in row.columns.items():
        items += column.blank(count)
    return inputs


def _instance_id(row: TrainingRow) -> str:
    if row.baseline is None:
        return row.episode.group_id
    return f"{row.episode.group_id}/{row.baseline}"


def _by_instance(rows: list[TrainingRow]) -> list[TrainingRow]:
    """SkyRL wants an instance's rows together, and an agent with its own baseline is an instance."""
    if all(row.baseline is None for row in rows):
        return rows
    places = {name: place for place, name in enumerate(dict.fromkeys(map(_instance_id, rows)))}
    return sorted(rows, key=lambda row: places[_instance_id(row)])


def _last_steps(rows: list[TrainingRow]) -> list[bool]:
    owners = [(row.episode_index, row.baseline) for row in rows]
    return [owner != following for owner, following in zip_longest(owners, owners[1:])]


def _reward_list(row: TrainingRow) -> list[float]:
    rewards = [0.0] * len(row.response_ids)
    for position, reward in row.token_rewards.items():
        rewards[position] = reward
    return rewards


def _labels(row: TrainingRow) -> dict[str, str]:
    """The episode's `stop_reason` stays out of `stop_reasons`, where SkyRL masks all but "stop"."""
    labels = {"episode_stop_reason": row.episode.stop_reason, "episode_agent": row.agent}
    return {name: label for name, label in labels.items() if label is not None}
