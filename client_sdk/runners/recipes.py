"""How each harness is started. The data is in `recipes.toml`, which explains its keys."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

PLACEHOLDER = re.compile(r"\{(\w+)\}")


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    install: str
    command: list[str]
    unattended: list[str] = []
    interactive: list[str] = []
    stdin: str = "{prompt}"
    misreads: str | None = None
    preface: str = "Task:\n"
    least_context: int = 0
    prefixes: tuple[str, ...] = ()
    env: dict[str, str] = {}
    files: dict[str, Any] = {}

    def as_text(self, prompt: str) -> str:
        """So that a prompt such as "/app/main.py fails" is not taken for a command of the harness."""
        return self.preface + prompt if self.misreads and re.search(self.misreads, prompt) else prompt


@cache
def recipes() -> dict[str, Recipe]:
    text = Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), dict[str, Recipe])


def recipe_of(name: str) -> Recipe:
    if name not in recipes():
        raise ValueError(f"There is no harness {name!r:.80}. Choose from: {', '.join(sorted(recipes()))}")
    return recipes()[name]


def filled_text(template: str, values: Mapping[str, object]) -> str:
    """In one pass, so that what a value holds is never taken for a placeholder."""
    return PLACEHOLDER.sub(lambda found: str(values[found[1]]), template)


def filled(template: Any, values: Mapping[str, object]) -> Any:
    """A placeholder that stands alone keeps its value's type."""
    if isinstance(template, dict):
        return {filled_text(key, values): filled(value, values) for key, value in template.items()}
    if isinstance(template, list):
        return [filled(item, values) for item in template]
    if not isinstance(template, str):
        return template
    if alone := PLACEHOLDER.fullmatch(template):
        return values[alone[1]]
    return filled_text(template, values)
