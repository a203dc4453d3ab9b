"""What a SkyRL generator returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from client_sdk.batch import summarize
from client_sdk.export.rows import Episodes, LimitKeywords, Limits, entries_of, is_truncated
from client_sdk.records import Trajectory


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
    entries = entries_of(episodes, Limits(**limits), main_only=not step_wise, groups=groups)
    names = trajectory_ids or [TrajectoryID(e.episode.group_id, e.episode.repeat_index) for e in entries]
    found = [(name, entry, row) for name, entry in zip(names, entries, strict=True) for row in entry.rows]
    metrics = summarize(entry.episode for entry in entries)
    metrics["tokens/left_out"] = sum(entry.left_out for entry in entries)
    return {
        "prompt_token_ids": [row.prompt_ids for _, _, row in found],
        "response_ids": [row.response_ids for _, _, row in found],
        "loss_masks": [row.response_mask for _, _, row in found],
        "rollout_logprobs": [row.response_logprobs for _, _, row in found],
        "rewards": [entry.reward for _, entry, _ in found],
        "stop_reasons": [_stop_reason(row) for _, _, row in found],
        "trajectory_ids": [name for name, _, _ in found],
        "is_last_step": [row is entry.rows[-1] for _, entry, row in found] if step_wise else None,
        "env_metrics": [entry.episode.metadata | entry.episode.reward_metrics for _, entry, _ in found],
        "rollout_metrics": {f"gateway/{name}": value for name, value in metrics.items()},
    }


def _stop_reason(row: Trajectory) -> str:
    # A placeholder says "stop": SkyRL can zero any other row's reward, which would move the baseline.
    return "length" if is_truncated(row) else "stop"
