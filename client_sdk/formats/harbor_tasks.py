"""A folder of Harbor tasks, as samples. Harbor itself need not be installed."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from client_sdk.errors import FormatError
from client_sdk.formats.values import to_jsonable

CONFIG = "task.toml"
INSTRUCTION = "instruction.md"


def read_harbor_tasks(folder: Path) -> list[dict[str, Any]]:
    """The task that `folder` is, or those at any depth below it, in the order of their paths."""
    tasks = [_sample(task) for task in _task_folders(folder.resolve(), frozenset())]
    if not tasks:
        raise FormatError(f"{folder} has no Harbor task: a folder with {CONFIG} and {INSTRUCTION}.")
    return tasks


def _task_folders(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """`above` ends a loop of links."""
    if (folder / CONFIG).exists():
        yield folder
    elif (folder / INSTRUCTION).exists():
        raise FormatError(f"{folder} has {INSTRUCTION} and no {CONFIG}. Add one, or move the folder away.")
    elif folder not in above:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _task_folders(child.resolve(), above | {folder})


def _sample(folder: Path) -> dict[str, Any]:
    """The path is absolute, so that a run resumes from any directory."""
    config = _config(folder / CONFIG)
    if not config.get("steps") and not (folder / INSTRUCTION).is_file():
        raise FormatError(f"{folder} has {CONFIG} and no {INSTRUCTION}.")
    package = config.get("task")
    name = package.get("name") if isinstance(package, dict) else None
    about = {"name": name or folder.name, "metadata": config.get("metadata", {})}
    return {"task": str(folder), **to_jsonable(about)}


def _config(path: Path) -> dict[str, Any]:
    try:
        # As Harbor reads it, so a byte order mark is refused here and not in each episode.
        text = path.read_text(encoding="utf-8")
        if text.startswith("\ufeff"):
            raise FormatError(f"{path} starts with a byte order mark, which Harbor refuses. Save it without.")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not UTF-8. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise FormatError(f"{path} is not TOML: {error}") from None
    except RecursionError:
        raise FormatError(f"{path} is nested too deeply.") from None
