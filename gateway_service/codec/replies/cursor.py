"""Reads a tool call and its values from left to right. Whatever is malformed raises `ValueError`."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from gateway_service.core.conversation import Tools

Call = tuple[str, dict[str, Any]]

SPACE = re.compile(r"\s*")
NAME = re.compile("[^\\s<>\"'(){}\\[\\]=,\ud800-\udfff]+")
_JSON = json.JSONDecoder()
GEMMA_QUOTE = '<|"|>'
CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"'}
JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}

_SCALAR = re.compile(r"[\w.+-]+")
_QUOTED = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""", re.DOTALL)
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


def read_value(cursor: Cursor) -> Any:
    """JSON, a Python literal, or Gemma's notation with its bare keys and its own quote."""
    if cursor.take(GEMMA_QUOTE):
        return cursor.until(GEMMA_QUOTE)
    if cursor.sees("'", '"'):
        return _unquote(cursor.match(_QUOTED)[0])
    if cursor.take("["):
        return [read_value(cursor) for _ in cursor.items("]")]
    if cursor.take("{"):
        return {_read_key(cursor): read_value(cursor) for _ in cursor.items("}")}
    word = cursor.match(_SCALAR)[0]
    return CONSTANTS[word.lower()] if word.lower() in CONSTANTS else json.loads(word)


def _read_key(cursor: Cursor) -> str:
    if not cursor.sees(GEMMA_QUOTE, "'", '"'):
        return cursor.until(":").strip()
    key: str = read_value(cursor)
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


def typed(text: str, key: str, parameters: Any) -> Any:
    """The value of an unquoted argument. Text that fits none of the schema's types stays text."""
    choices = list(_choices(_dig(parameters, ["properties", key]), parameters))
    allowed = {name for choice in choices for name in _types(choice)}
    if allowed and any(choice.get("nullable") for choice in choices):
        allowed.add("null")
    if allowed == {"string"} or any(text in _listed(choice) for choice in choices):
        return text
    cursor = Cursor(text)
    try:
        value = read_value(cursor)
        spelling = json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    takes_any_text = not allowed or any("string" in _types(one) and not _listed(one) for one in choices)
    if takes_any_text and (text.strip() == "none" or (type(value) in (int, float) and spelling != text)):
        return text
    fits = not allowed or allowed & JSON_TYPES[type(value)]
    if not fits or isinstance(value, str) or text[cursor.at :].strip():
        return text
    return value


def _choices(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """The schema, and those that it is made of."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(one := pending.pop(), dict):
            yield one
            pending += _list(one.get("anyOf")) + _list(one.get("oneOf")) + _list(one.get("allOf"))
            if isinstance(reference := one.get("$ref"), str) and reference not in seen:
                seen.add(reference)
                pending.append(_dig(root, reference.split("/")[1:]))


def _types(schema: dict[str, Any]) -> set[str]:
    declared = schema.get("type")
    types = {name for name in [declared, *_list(declared)] if isinstance(name, str)}
    return types or {name for value in _listed(schema) for name in JSON_TYPES[type(value)]}


def _listed(schema: dict[str, Any]) -> list[Any]:
    return _list(schema.get("enum")) + ([schema["const"]] if "const" in schema else [])


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dig(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
