"""Argument values, as the formats that are not JSON write them."""

import json
import re
from contextlib import suppress
from typing import Any

from gateway_service.codec.replies.cursor import Cursor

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
    return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else ESCAPES.get(escape[1], escape[0])


def typed(text: str, key: str, parameters: Any) -> Any:
    """The value of an unquoted argument. Text that fits none of the schema's types stays text."""
    allowed = _types(_dig(parameters, ["properties", key]), parameters, set())
    if allowed == {"string"}:
        return text
    cursor = Cursor(text)
    try:
        value = read_value(cursor)
    except ValueError:
        return text
    fits = not allowed or allowed & JSON_TYPES[type(value)]
    return value if fits and not isinstance(value, str) and not text[cursor.at :].strip() else text


def _types(schema: Any, root: Any, seen: set[str]) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type")
    types = {name for name in [declared, *_list(declared)] if isinstance(name, str)}
    if not types:
        for value in _list(schema.get("enum")) + ([schema["const"]] if "const" in schema else []):
            types |= JSON_TYPES[type(value)]
    for choice in _list(schema.get("anyOf")) + _list(schema.get("oneOf")) + _list(schema.get("allOf")):
        types |= _types(choice, root, seen)
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        seen.add(reference)
        types |= _types(_dig(root, reference.split("/")[1:]), root, seen)
    return types | {"null"} if types and schema.get("nullable") else types


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _dig(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
