"""What a sample must have, or its runner is bound to fail."""

import inspect
from collections.abc import Mapping
from typing import Any

from client_sdk.runners.base import OWN_ARGUMENTS
from client_sdk.runners.command import CommandRunner
from client_sdk.runners.harness import HarnessRunner
from client_sdk.runners.ray import RayRunner


def required_keys(runner: object) -> list[str]:
    """A subclass with a `__call__` of its own may make up what its base needs, so only that is looked at."""
    if not callable(runner):
        return []
    if isinstance(runner, RayRunner) and type(runner).__call__ is RayRunner.__call__:
        return required_keys(runner.runner)
    if isinstance(runner, CommandRunner) and type(runner).__call__ is CommandRunner.__call__:
        setup = runner.setup if isinstance(runner, HarnessRunner) else None
        keys = [runner.prompt_key, *required_keys(setup), *required_keys(runner.grader)]
        return [key for key in keys if key and key not in ("outcome", "workdir")]
    return [
        parameter.name
        for parameter in inspect.signature(runner).parameters.values()
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and parameter.default is parameter.empty
        and parameter.name not in OWN_ARGUMENTS
    ]


def check_prompt(runner: object, sample: Mapping[str, Any]) -> None:
    """Raises the `ValueError` with which a harness would refuse it."""
    if isinstance(runner, RayRunner) and type(runner).__call__ is RayRunner.__call__:
        check_prompt(runner.runner, sample)
    elif isinstance(runner, HarnessRunner) and type(runner).__call__ is CommandRunner.__call__:
        runner._prompt(dict(sample))
