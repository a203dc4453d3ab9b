"""A file of samples: one JSON object a line."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from client_sdk.errors import FormatError
from client_sdk.formats.jsonl import numbered_lines
from client_sdk.runners.base import require_sample


def read_tasks(
    path: Path, required: Collection[str] = (), prompt_key: str | None = None
) -> list[dict[str, Any]]:
    tasks = [_task(line, where, required, prompt_key) for where, _, line in numbered_lines(path)]
    if not tasks:
        raise FormatError(f'{path} has no tasks. Give each a line, such as {{"raw_prompt": "..."}}')
    return tasks


def _task(line: bytes, where: str, required: Collection[str], prompt_key: str | None) -> dict[str, Any]:
    try:
        value = json.loads(line.decode("utf-8-sig"))
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeDecodeError:
        raise FormatError(f"{where} is not UTF-8. Save the file as UTF-8.") from None
    except UnicodeEncodeError:
        raise FormatError(f"{where} holds half of a surrogate pair, such as \\ud83d alone.") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at column {error.pos + 1}"
        raise FormatError(f"{where} is not JSON ({cause}). Put one whole object on each line.") from None
    except RecursionError:
        raise FormatError(f"{where} is nested too deeply.") from None
    except ValueError as error:
        raise FormatError(f"{where}: {error}") from None
    try:
        task = require_sample(value, where)
    except (TypeError, ValueError) as error:
        raise FormatError(str(error)) from None
    if missing := [key for key in required if key not in task]:
        raise FormatError(f"{where} has no {missing[0]!r}, which the agent needs. Its keys are {list(task)}.")
    if prompt_key is not None and task.get(prompt_key) is None:
        raise FormatError(f"{where} has no {prompt_key!r}. Name the key of its prompt with --prompt-key.")
    return task
