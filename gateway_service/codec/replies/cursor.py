"""Reads a tool call from left to right. Whatever is malformed raises `ValueError`."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from gateway_service.conversation import Tools

Call = tuple[str, dict[str, Any]]

SPACE = re.compile(r"\s*")
NAME = re.compile("[^\\s<>\"'(){}\\[\\]=,\ud800-\udfff]+")
_JSON = json.JSONDecoder()


class Cursor:
    def __init__(self, text: str, at: int = 0, literal: Callable[[str], str] = str) -> None:
        self.text = text
        self.at = at
        self.tools = Tools()
        self.literal = literal

    def sees(self, *words: str) -> bool:
        """Whether one of the words comes next, after any whitespace."""
        return self.text.startswith(tuple(map(self.literal, words)), self._past_space())

    def take(self, word: str) -> bool:
        if found := self.sees(word):
            self.at = self._past_space() + len(self.literal(word))
        return found

    def expect(self, *words: str) -> None:
        for word in words:
            if not self.take(word):
                raise ValueError(f"expected {word}")

    def until(self, word: str, *, before: tuple[str, ...] = ()) -> str:
        """The text up to `word`. With `before`, up to the first that one of those follows."""
        start, word = self.at, self.literal(word)
        while True:
            end = self.text.index(word, self.at)
            self.at = end + len(word)
            if not before or self.sees(*before):
                return self.text[start:end]

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self.text, self._past_space())
        if not found:
            raise ValueError(f"expected {pattern.pattern}")
        self.at = found.end()
        return found

    def name(self) -> str:
        return self.match(NAME)[0]

    def object(self) -> dict[str, Any]:
        value, self.at = _JSON.raw_decode(self.text, self._past_space())
        if not isinstance(value, dict):
            raise ValueError("expected a JSON object")
        return value

    def items(self, close: str, separator: str = ",") -> Iterator[None]:
        """Yields where each item of a list starts, and takes the word that closes the list."""
        while not self.take(close):
            yield
            if not self.sees(close):
                self.expect(separator)

    def _past_space(self) -> int:
        space = SPACE.match(self.text, self.at)
        assert space
        return space.end()
