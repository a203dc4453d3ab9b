"""Finds what a command line names: `module:name`, `file.py:name`, a URL or a command."""

import inspect
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from client_sdk.runners import AgentRunner, CommandRunner, HttpRunner
from client_sdk.runners.base import OWN_ARGUMENTS

REFERENCE = re.compile(r"(?:[\w.]+|.+\.py):\w+")


def load(reference: str) -> Any:
    if not REFERENCE.fullmatch(reference):
        raise ValueError(f"{reference!r} is not of the form module:name or file.py:name")
    module, _, name = reference.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        if not Path(module).is_file():
            raise ValueError(f"Cannot load {reference}: there is no file {module}")
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        return getattr(import_module(module), name)
    except Exception as error:
        raise ValueError(f"Cannot load {reference}: {type(error).__name__}: {error}") from None


def load_instance(reference: str) -> Any:
    found = load(reference)
    return found() if isinstance(found, type) else found


def load_runner(words: Sequence[str], grader: str | None, prompt_key: str) -> AgentRunner:
    is_service = len(words) == 1 and words[0].startswith(("http://", "https://"))
    is_function = len(words) == 1 and REFERENCE.fullmatch(words[0])
    if not is_service and not is_function:
        return CommandRunner(installed(words), grader=_grader(grader), prompt_key=prompt_key or None)
    if grader:
        raise ValueError("--grader is for an agent that is a command. Use --scorer.")
    runner: AgentRunner = HttpRunner(words[0]) if is_service else load_instance(words[0])
    return runner


def installed(command: Sequence[str]) -> Sequence[str]:
    if not command or shutil.which(command[0]) is None:
        raise ValueError(f"Cannot run {shlex.join(command[:1])}: it is not on the PATH, or not executable")
    return command


def required_keys(runner: object) -> list[str]:
    """The keys without which a sample is bound to fail."""
    parameters = inspect.signature(runner).parameters.values() if callable(runner) else []
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        and parameter.default is parameter.empty
        and parameter.name not in OWN_ARGUMENTS
    ]


def _grader(text: str | None) -> Any:
    if text is None:
        return None
    return load(text) if REFERENCE.fullmatch(text) else installed(shlex.split(text))
