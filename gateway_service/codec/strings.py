"""Small tools for text."""

import re
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any


def shared_start(one: str, other: str) -> str:
    pairs = enumerate(zip(one, other, strict=False))
    return one[: next((index for index, (a, b) in pairs if a != b), len(other))]


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the words. They share branches, so that a thousand are as quick as a few."""
    ordered = sorted(set(words) - {""})
    return re.compile(_branches(ordered) if ordered else "(?!)")


def _branches(words: list[str]) -> str:
    shared = shared_start(words[0], words[-1])
    rests = [word[len(shared) :] for word in words if word != shared]
    if not rests:
        return re.escape(shared)
    choices = "|".join(_branches(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{choices}){'?' if words[0] == shared else ''}"


class Markers:
    """Finds words in a text that arrives in pieces."""

    def __init__(self, words: Iterable[str]) -> None:
        words = [word for word in words if word]
        self.pattern = any_of(words)
        self._beginnings = {word[:size] for word in words for size in range(1, len(word))}
        self._initials = any_of(word[0] for word in words)
        self._reach = max(map(len, words), default=0)

    def undecided(self, text: str, start: int = 0) -> int:
        """From where on the text may yet grow into one of the words; its length if nowhere."""
        at = max(start, len(text) - self._reach)
        while initial := self._initials.search(text, at):
            if text[initial.start() :] in self._beginnings:
                return initial.start()
            at = initial.end()
        return len(text)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value with each of its strings changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value
