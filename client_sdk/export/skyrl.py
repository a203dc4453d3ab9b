"""What a SkyRL generator returns."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Unpack

from client_sdk.export.rows import Episodes, LimitKeywords, Limits, training_rows
from client_sdk.summary import summarize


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
    **limits: Unpack[LimitKeywords],
) -> dict[str, Any]:
    """A `GeneratorOutput`: one row an episode, or all rows if `step_wise`.

    `trajectory_ids` are those of the generator's input, one for each episode. They say what the groups are.
    """
    groups = None if trajectory_ids is None else [name.instance_id for name in trajectory_ids]
    rows = training_rows(episodes, Limits(**limits), main_only=not step_wise, groups=groups)
    last_rows = [row for row in rows if row.is_last]
    if trajectory_ids is None:
        trajectory_ids = [TrajectoryID(row.episode.group_id, row.episode.repeat_index) for row in last_rows]
    metrics = summarize(row.episode for row in last_rows)
    metrics["tokens/left_out"] = sum(row.left_out for row in last_rows)
    return {
        "prompt_token_ids": [row.prompt_ids for row in rows],
        "response_ids": [row.response_ids for row in rows],
        "loss_masks": [row.mask for row in rows],
        "rollout_logprobs": [row.logprobs for row in rows],
        "rewards": [row.reward for row in rows],
        # A placeholder says "stop": SkyRL can zero any other row's reward, which would move the baseline.
        "stop_reasons": ["length" if row.truncated else "stop" for row in rows],
        "trajectory_ids": [deepcopy(trajectory_ids[row.episode_index]) for row in rows],
        "is_last_step": [row.is_last for row in rows] if step_wise else None,
        "env_metrics": [row.metadata | row.metrics for row in rows],
        "rollout_metrics": {f"gateway/{name}": value for name, value in metrics.items()},
    }
