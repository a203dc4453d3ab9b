"""The keys of a sample without which a runner is bound to fail."""

import inspect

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
        setup = runner._setup if isinstance(runner, HarnessRunner) else None
        keys = [runner.prompt_key, *required_keys(setup), *required_keys(runner.grader)]
        return [key for key in keys if key and key not in ("outcome", "workdir")]
    return [
        parameter.name
        for parameter in inspect.signature(runner).parameters.values()
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and parameter.default is parameter.empty
        and parameter.name not in OWN_ARGUMENTS
    ]
