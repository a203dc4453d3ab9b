"""The types that a tool's schema gives to arguments that are written as plain text."""

import json
from collections.abc import Iterator
from typing import Any

from gateway_service.codec.replies.cursor import Cursor, read_value

JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def typed(text: str, schema: Any, root: Any) -> Any:
    """The value of an unquoted argument. Text that fits none of the schema's types stays text."""
    choices = list(_choices(schema, root))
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
    if not fits or isinstance(value, str) or not cursor.is_done():
        return text
    return value


def types_of(schema: Any, root: Any) -> set[str]:
    return {name for choice in _choices(schema, root) for name in _types(choice)}


def member(schema: Any, root: Any, *path: str) -> Any:
    """The schema of a property, or of an array's items."""
    members = (_dig(choice, list(path)) for choice in _choices(schema, root))
    return next(filter(None, members), None)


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
