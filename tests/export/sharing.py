"""Finds the parts of an export's output that are shared, by changing each and seeing what else changes."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum

import numpy as np
import torch
from msgspec import Struct, structs

from tests.export.support import batch_of, episode, row


def nested_batch():
    """Each place where an episode can hold something mutable has more inside it."""

    def fields():
        prompt = [{"role": "user", "content": "Hi"}]
        return {
            "sample": {"raw_prompt": prompt, "prompt": prompt, "extra_info": {"tests": ["a"]}},
            "metadata": {"subgoals": [{"passed": True}]},
            "reward_metrics": {"acc": 1.0},
        }

    main = row()
    main.messages[-1]["tool_calls"] = [{"function": {"name": "run"}}]
    return batch_of(
        episode(1.0, main, row(kind="branch"), **fields()),
        episode(0.0, **fields()),
        episode(None, **fields()),
        episode(None, **fields()),
        episode(1.0, row(), row(kind="branch"), group="lone", **fields()),
        episode(None, group="lone", **fields()),
    )


def assert_shares_nothing(output, source):
    """Spoils `output`."""
    outputs = dict(_parts(output, "output"))
    parts = outputs | dict(_parts(source, "source"))
    assert len(outputs) > 1
    for path, part in outputs.items():
        before = {name: _state(other) for name, other in parts.items()}
        _change(part)
        changed = [name for name, other in parts.items() if _state(other) != before[name]]
        assert changed == [path], f"A change to {path} changed {changed}"


def _parts(value, path):
    """Each mutable part, at any depth, after its path."""
    if isinstance(value, torch.Tensor):
        value = value.numpy()
    if isinstance(value, list | dict | np.ndarray) or _is_mutable_object(value):
        yield path, value
    for key, child in _children(value):
        yield from _parts(child, f"{path}[{key!r}]")


def _has_attributes(value):
    return hasattr(value, "__dict__") and not isinstance(value, Enum | Mapping)


def _is_mutable_object(value):
    frozen = is_dataclass(value) and value.__dataclass_params__.frozen
    return _has_attributes(value) and not frozen


def _children(value):
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return enumerate(value)
    if isinstance(value, Struct):
        return structs.asdict(value).items()
    return vars(value).items() if _has_attributes(value) else ()


def _change(part):
    if isinstance(part, list):
        part.append("changed")
    elif isinstance(part, np.ndarray):
        part.flat[0] = "changed" if part.dtype == object else part.flat[0] + 1
    elif isinstance(part, dict):
        part["changed"] = True
    else:
        vars(part)["changed"] = True


def _state(part):
    """Without what is inside it, since that has a path of its own."""
    if isinstance(part, np.ndarray):
        return part.tobytes()
    return len(part) if isinstance(part, list | dict) else len(vars(part))
