"""The tasks of a run, held against what its agent needs before any work starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from client_sdk.errors import FormatError
from client_sdk.formats.tables import SEPARATORS
from client_sdk.formats.tasks import located_tasks
from client_sdk.layouts import SOURCES, with_names
from client_sdk.rewards import extra_info_of
from client_sdk.runners import HarborRunner, HttpRunner
from client_sdk.runners.base import Runners, require_sample
from client_sdk.runners.needs import check_prompt, required_keys


def read_tasks(path: Path, runner: Runners, *, has_scorer: bool) -> list[dict[str, Any]]:
    required, prompt_key = required_keys(runner), getattr(runner, "prompt_key", None)
    as_json = hasattr(runner, "prompt_key") or isinstance(runner, HttpRunner)
    tasks = []
    for where, task in located_tasks(path, as_json):
        given = _given(task, where, required, has_scorer)
        keys = f"Its keys are {list(task)}."
        if isinstance(runner, HarborRunner) and "task" in required and "task" not in given:
            raise FormatError(
                f"{where} has no 'task'. Harbor needs a folder of tasks, or the path of one there. {keys}"
            )
        if prompt_key is not None and given.get(prompt_key) is None:
            if path.is_dir():
                raise FormatError(f"{path} holds Harbor's tasks. Run them with --harbor-agent.")
            raise FormatError(
                f"{where} has no {prompt_key!r}. Name the key of its prompt with --prompt-key. {keys}"
            )
        if missing := [key for key in required if key not in given]:
            names = " or ".join([missing[0], *SOURCES.get(missing[0], ())])
            raise FormatError(
                f"{where} has no {missing[0]!r}, which the agent needs. {keys} "
                f"Name one {names}, or rename the function's parameter."
            )
        if path.suffix.lower() in SEPARATORS and (prompt_key or "raw_prompt" in required):
            _check_prompt_cell(given[prompt_key or "raw_prompt"], where)
        try:
            check_prompt(runner, given)
        except (TypeError, ValueError) as error:
            raise FormatError(f"{where}: {error}") from None
        tasks.append(task)
    return tasks


def _given(task: dict[str, Any], where: str, required: list[str], has_scorer: bool) -> Mapping[str, Any]:
    try:
        require_sample(task, where)
    except ValueError as error:
        raise FormatError(str(error)) from None
    try:
        if has_scorer:
            extra_info_of(task)
        return with_names(task, required)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{where}: {error}") from None


def _check_prompt_cell(prompt: object, where: str) -> None:
    """A table has no null and no list. Its rows of totals or notes are told by this too."""
    if not str(prompt).strip():
        raise FormatError(f"{where} has an empty prompt. Fill it in, or delete the row.")
    if isinstance(prompt, str) and prompt.startswith(("[{'role':", "[{'content':")):
        raise FormatError(f"{where} has messages as Python prints them. Save it as Parquet or JSON Lines.")
