"""What a runner says about its episode."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct, structs

from client_sdk.errors import excusing

RESULT_JSON = '{"reward": 1.0, "accuracy": 1.0, "finished": true, "extra_info": {}}'
MAX_RESULT_BYTES = 16 * 2**20
MAX_NAME_LENGTH = 256


class TaskResult(Struct, frozen=True):
    """`reward=None` means "no reward from me", and `finished=None` means "I cannot tell"."""

    reward: float | None = None
    accuracy: float | None = None
    finished: bool | None = None
    extra_info: dict[str, Any] = {}
    metrics: dict[str, float] = {}
    agent_rewards: dict[str, float] = {}
    turn_rewards: dict[str, float] = {}
    """By the `id` of the reply."""
    final_turn: str | None = None
    """The `id` of the reply that is the episode's answer."""

    @excusing()
    def __post_init__(self) -> None:
        for name in ("reward", "accuracy"):
            if (value := getattr(self, name)) is not None:
                structs.force_setattr(self, name, finite(value, f"TaskResult.{name}"))
        if self.finished is not None:
            if not isinstance(self.finished, bool | np.bool_):
                raise TypeError(f"TaskResult.finished must be True, False or None, not {self.finished!r:.80}")
            structs.force_setattr(self, "finished", bool(self.finished))
        if not isinstance(self.extra_info, Mapping | None):
            raise TypeError(f"TaskResult.extra_info must be a dict, not {self.extra_info!r:.80}")
        structs.force_setattr(self, "extra_info", dict(self.extra_info or {}))
        for name in ("metrics", "agent_rewards", "turn_rewards"):
            structs.force_setattr(self, name, _named_numbers(getattr(self, name), f"TaskResult.{name}"))
        if self.accuracy is not None and self.metrics.get("acc", self.accuracy) != self.accuracy:
            raise ValueError('TaskResult.metrics["acc"] and TaskResult.accuracy differ. Give one of them.')
        if self.final_turn is not None:
            structs.force_setattr(self, "final_turn", require_name(self.final_turn, "TaskResult.final_turn"))


def _named_numbers(numbers: object, field: str) -> dict[str, float]:
    if not isinstance(numbers, Mapping | None):
        raise TypeError(f"{field} must be a dict of numbers, not {numbers!r:.80}")
    return {
        require_name(key, f"A key of {field}"): finite(value, f"{field}[{key!r}]")
        for key, value in (numbers or {}).items()
    }


def require_name(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r:.80}")
    # Half of a surrogate pair could be neither sent nor saved.
    text = str.encode(value, errors="replace").decode()
    if text != value or not 0 < len(text) <= MAX_NAME_LENGTH:
        raise ValueError(f"{what} must be 1 to {MAX_NAME_LENGTH} characters of text, not {value!r:.80}")
    return text


def is_scalar(value: Any) -> bool:
    """True for numbers of Python and numpy, and for tensors with no dimensions."""
    return (
        hasattr(value, "__float__")
        and not isinstance(value, str | bytes | complex)
        and getattr(value, "ndim", 0) == 0
    )


def finite(value: Any, name: str) -> float:
    if not is_scalar(value):
        raise TypeError(f"{name} must be a number, not {value!r:.80}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


@excusing()
def require_result(value: object, source: str) -> TaskResult:
    if not isinstance(value, TaskResult):
        raise TypeError(
            f"{source} returned {value!r:.80}. Return TaskResult(reward=1.0, accuracy=1.0, finished=True, "
            "extra_info={...}), or TaskResult(reward=None) for no reward."
        )
    return value


@excusing()
def parse_result(data: bytes, source: str) -> TaskResult:
    """Reads the JSON form, which commands and remote services give."""
    try:
        if len(data) > MAX_RESULT_BYTES:
            raise ValueError(f"it is over {MAX_RESULT_BYTES // 2**20} MiB")
        fields = json.loads(data.decode("utf-8-sig"))
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")
        if unknown := fields.keys() - TaskResult.__struct_fields__:
            raise ValueError(f"unknown key {min(unknown)!r:.80}; your own keys go under extra_info")
        return TaskResult(**fields)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else error
        raise ValueError(f"{source} is not a result ({cause}). The form is {RESULT_JSON}") from None
