"""The tasks of a run, held against what its agent needs before any work starts."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from client_sdk.errors import FormatError
from client_sdk.formats.tables import SEPARATORS
from client_sdk.formats.tasks import located_tasks
from client_sdk.layouts import with_trainer_names
from client_sdk.runners.base import require_sample


def read_tasks(
    path: Path, required: Collection[str] = (), prompt_key: str | None = None, *, as_json: bool = False
) -> list[dict[str, Any]]:
    located = list(located_tasks(path, as_json))
    tasks = [task for _, task in located]
    if "raw_prompt" in (*required, prompt_key) and not any("raw_prompt" in task for task in tasks):
        for task in tasks:
            if "prompt" in task and "raw_prompt" not in with_trainer_names(task):
                task["raw_prompt"] = task["prompt"]
    for where, task in located:
        _check(task, where, required, prompt_key)
        if path.suffix.lower() in SEPARATORS and (prompt_key or "raw_prompt" in required):
            _check_prompt_cell(task, where, prompt_key or "raw_prompt")
    return tasks


def _check(task: dict[str, Any], where: str, required: Collection[str], prompt_key: str | None) -> None:
    try:
        given = with_trainer_names(require_sample(task, where))
    except (TypeError, ValueError) as error:
        raise FormatError(str(error)) from None
    if missing := [key for key in required if key not in given]:
        raise FormatError(f"{where} has no {missing[0]!r}, which the agent needs. Its keys are {list(task)}.")
    if prompt_key is not None and given.get(prompt_key) is None:
        raise FormatError(
            f"{where} has no {prompt_key!r}. Name the key of its prompt with --prompt-key. "
            f"Its keys are {list(task)}."
        )


def _check_prompt_cell(task: dict[str, Any], where: str, key: str) -> None:
    """A table has no null. Its rows of totals or notes are told by this too."""
    prompt = with_trainer_names(task).get(key)
    if isinstance(prompt, str) and not prompt.strip():
        raise FormatError(f"{where} has an empty prompt. Fill it in, or delete the row.")
