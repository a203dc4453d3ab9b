"""Reads a tool call and its values from left to right. Whatever is malformed raises `ValueError`."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from gateway_service.codec.replies.patterns import Pattern
from gateway_service.core.conversation import Tools


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    own_id: str = ""


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Two values under one key may be what is left of two calls."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f"{key!r} has two values")
    return fields


SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder(object_pairs_hook=unique)
CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"'}

_SCALAR = re.compile(r"-?\d+(?:\.\d+)?(?:e[+-]?\d+)?|true|false|null|none", re.IGNORECASE)
_QUOTED = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""", re.DOTALL)
_BARE_KEY = re.compile("[^:{}<\ud800-\udfff]*")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)")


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

    def is_done(self) -> bool:
        return self._past_space() == len(self.text)

    def sees_match(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self.text, self._past_space()))

    def slots(self, pattern: Pattern) -> dict[str, str] | None:
        """Takes the pattern if it comes next, and gives what fills its slots."""
        if pattern.is_empty:
            return {}
        found = pattern.regex.match(self.text, self._past_space())
        if not found:
            return None
        self.at = found.end()
        return pattern.slots(found)

    def until(self, word: str) -> str:
        start, word = self.at, self.literal(word)
        end = self.text.index(word, start)
        self.at = end + len(word)
        return self.text[start:end]

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self.text, self._past_space())
        if not found:
            raise ValueError(f"expected {pattern.pattern}")
        self.at = found.end()
        return found

    def object(self) -> dict[str, Any]:
        value, self.at = _JSON.raw_decode(self.text, self._past_space())
        if not isinstance(value, dict):
            raise ValueError("expected a JSON object")
        return value

    def items(self, close: str) -> Iterator[None]:
        """Yields where each item of a list starts, and takes the word that closes the list."""
        while not self.take(close):
            yield
            if not self.sees(close):
                self.expect(",")

    def _past_space(self) -> int:
        space = SPACE.match(self.text, self.at)
        assert space
        return space.end()


def read_value(cursor: Cursor, quote: str = "") -> Any:
    """JSON or a Python literal. Keys may be bare, and a string may stand unescaped between two `quote`s."""
    if quote and cursor.take(quote):
        return cursor.until(quote)
    if cursor.sees("'", '"'):
        return _unquote(cursor.match(_QUOTED)[0])
    if cursor.take("["):
        return [read_value(cursor, quote) for _ in cursor.items("]")]
    if cursor.take("{"):
        return unique([(_read_key(cursor, quote), read_value(cursor, quote)) for _ in cursor.items("}")])
    word = cursor.match(_SCALAR)[0]
    return CONSTANTS[word.lower()] if word.lower() in CONSTANTS else json.loads(word)


def _read_key(cursor: Cursor, quote: str) -> str:
    is_quoted = cursor.sees("'", '"', quote or '"')
    key: str = read_value(cursor, quote) if is_quoted else cursor.match(_BARE_KEY)[0].strip()
    cursor.expect(":")
    return key


def _unquote(quoted: str) -> str:
    with suppress(ValueError):
        return str(json.loads(quoted, strict=False))
    return _ESCAPE.sub(_unescape, quoted[1:-1])


def _unescape(escape: re.Match[str]) -> str:
    if code_point := escape[1][1:]:
        return chr(int(code_point, 16))
    return ESCAPES.get(escape[1], escape[0])
