"""What runs an agent."""

from collections.abc import Awaitable, Mapping
from copy import deepcopy
from os import PathLike
from typing import Any, Protocol

from client_sdk.result import TaskResult

Sample = Mapping[str, Any]

OWN_ARGUMENTS = ("session", "sample_index", "repeat_index")


class AgentRunner(Protocol):
    """Any function, coroutine function or callable object. It may have a `reward_adapter` attribute."""

    def __call__(self, *args: Any, **kwargs: Any) -> TaskResult | Awaitable[TaskResult]:
        """Gets those that it takes of `session`, `sample_index`, `repeat_index` and the sample's keys."""


Runners = AgentRunner | Mapping[str, AgentRunner]


def require_sample(sample: object, name: str) -> dict[str, Any]:
    if not isinstance(sample, Mapping):
        raise TypeError(f'{name} must be a mapping such as {{"raw_prompt": "..."}}, not {sample!r:.80}')
    for key in sample:
        if not isinstance(key, str):
            raise TypeError(f"{name} has the key {key!r:.80}. Keys become keyword arguments, so use strings.")
        if key in OWN_ARGUMENTS:
            raise ValueError(f"{name} has the key {key!r}, which the runner gets from the SDK. Rename it.")
    return dict(sample)


def require_several(samples: object) -> None:
    if isinstance(samples, Mapping):
        raise TypeError("samples must be a list of mappings, not one mapping. Write [sample].")
    if isinstance(samples, str | PathLike):
        raise TypeError("samples must be a list of mappings, not a path. Write load_tasks(path).")


def each_domain(option: object) -> list[object]:
    """The values of an option that is given once, or for each `data_source`."""
    return list(option.values()) if isinstance(option, Mapping) else [option]


def require_runners(runners: Runners) -> None:
    for runner in each_domain(runners):
        if not callable(runner):
            raise TypeError(f"A runner must be a function or a callable object, not {runner!r:.80}")


def runner_for(sample: Sample, runners: Runners) -> AgentRunner:
    if not isinstance(runners, Mapping):
        return runners
    domain = sample.get("data_source", "")
    if domain not in runners:
        raise ValueError(f"The sample's data_source is {domain!r:.80}; there are runners for {list(runners)}")
    return runners[domain]


def own_copy(sample: Sample) -> dict[str, Any]:
    """Agents append to the list of messages that they are given, and the next must not see that."""
    try:
        return deepcopy(dict(sample))
    except TypeError as error:
        raise TypeError(
            f"The sample cannot be copied for each episode ({error}). "
            "Bind shared objects to the runner with functools.partial."
        ) from None
