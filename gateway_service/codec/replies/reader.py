"""Reads calls in any syntax. All texts here are in the tokenizer's symbols."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from gateway_service.codec.replies.arguments import Arguments
from gateway_service.codec.replies.cursor import Call, Cursor, read_value
from gateway_service.codec.replies.patterns import NAME, TAG, compiled
from gateway_service.codec.strings import map_strings
from gateway_service.codec.template.syntax import SLOT, Syntax


class Reader:
    """Starts where a block of calls opens. Without a block, it reads one call."""

    def __init__(self, syntax: Syntax, encode: Callable[[str], str]) -> None:
        self.syntax = syntax = msgspec.convert(map_strings(msgspec.to_builtins(syntax), encode), Syntax)
        patterns = syntax.call, *syntax.other_calls
        is_bare = any(not TAG.search(syntax.open + pattern) for pattern in patterns)
        self._forms = [_form(syntax, pattern, is_bare) for pattern in patterns]
        self._is_block = bool((syntax.open + syntax.separator + syntax.close).strip())

    def __call__(self, cursor: Cursor) -> list[Call]:
        syntax = self.syntax
        cursor.slots(compiled(syntax.after_text))
        if all(cursor.slots(compiled(other)) is None for other in syntax.other_opens):
            _expect(cursor, syntax.open)
        calls = [self._call(cursor)]
        while self._is_block and cursor.slots(compiled(syntax.separator)) is not None:
            if not any(cursor.sees_match(form.start) for form in self._forms):
                break
            calls.append(self._call(cursor))
        _expect(cursor, syntax.close)
        return calls

    def _call(self, cursor: Cursor) -> Call:
        start = cursor.at
        for form in self._forms[:-1]:
            with suppress(ValueError):
                return self._named(*form.read(cursor))
            cursor.at = start
        return self._named(*self._forms[-1].read(cursor))

    def _named(self, slots: dict[str, Any], arguments: Any) -> Call:
        name, id = slots.get("name"), slots.get("id")
        if not (isinstance(id, str) and NAME.fullmatch(id)):
            id = ""
        if name is None and self.syntax.id:
            name = _name_in(id, self.syntax.id)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("expected a name and arguments")
        return Call(name, arguments, id)


class Marked:
    """A call whose name stands between markers, and whose arguments are an object or come one by one."""

    def __init__(self, syntax: Syntax, pattern: str) -> None:
        self._syntax = syntax
        self._head, self._has_arguments, self._tail = pattern.partition("$arguments")
        self._pairs = Arguments(syntax, self._head, self._tail) if syntax.argument else None
        self.start = compiled(self._head).regex

    def read(self, cursor: Cursor) -> tuple[dict[str, Any], Any]:
        slots = _expect(cursor, self._head)
        if not self._has_arguments:
            return slots, {}
        arguments = (
            self._pairs.read(cursor, slots.get("name", "")) if self._pairs else _object(cursor, self._syntax)
        )
        later = _expect(cursor, self._tail)
        if any(slots.setdefault(slot, text) != text for slot, text in later.items()):
            raise ValueError("the call ends as another")
        return slots, arguments


class Fielded:
    """A call that is one object, with its name and arguments in fields that may come in any order."""

    def __init__(self, syntax: Syntax, head: str, shape: dict[str, Any], tail: str, is_bare: bool) -> None:
        self._syntax = syntax
        self._head, self._shape, self._tail = head, shape, tail
        self._is_bare = is_bare
        self._has_text_arguments = '"$arguments"' in syntax.call
        self.start = compiled(head + "{").regex

    def read(self, cursor: Cursor) -> tuple[dict[str, Any], Any]:
        slots: dict[str, Any] = _expect(cursor, self._head)
        slots |= self._fields(self._shape, _object(cursor, self._syntax))
        _expect(cursor, self._tail)
        arguments = slots.get("arguments", {})
        if self._has_text_arguments and isinstance(arguments, str):
            arguments = json.loads(arguments)
        return slots, arguments

    def _fields(self, shape: dict[str, Any], fields: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(fields, dict):
            raise ValueError("expected an object")
        for key, inner in shape.items():
            if key == "$name":
                (key,) = fields.keys() - shape.keys()
                yield "name", key
            if isinstance(inner, dict):
                yield from self._fields(inner, fields.get(key))
            elif key in fields and (slot := SLOT.fullmatch(str(inner))):
                yield slot[1], fields[key]
            elif SLOT.search(str(inner)) and isinstance(text := fields.get(key), str):
                pattern = compiled(str(inner))
                if found := pattern.regex.fullmatch(text):
                    yield from pattern.slots(found).items()
            elif inner == "$arguments" and (self._is_bare or fields.keys() - shape.keys()):
                # It is an answer that happens to be JSON, or its arguments are somewhere else.
                raise ValueError("expected arguments")


def _form(syntax: Syntax, pattern: str, is_bare: bool) -> Marked | Fielded:
    quoted = re.sub(r"(:\s*)(\$(?:arguments|index|id))", r'\1"\2"', pattern)
    for brace in re.finditer(r"\{", "" if syntax.argument else quoted.partition("$arguments")[0]):
        cursor = Cursor(quoted, brace.start())
        with suppress(ValueError):
            shape = read_value(cursor)
            if "$arguments" in quoted[brace.start() : cursor.at]:
                return Fielded(syntax, quoted[: brace.start()], shape, quoted[cursor.at :], is_bare)
    return Marked(syntax, pattern)


def _object(cursor: Cursor, syntax: Syntax) -> Any:
    return cursor.object() if syntax.values == "json" else read_value(cursor, syntax.quote)


def _expect(cursor: Cursor, pattern: str) -> dict[str, str]:
    if (slots := cursor.slots(compiled(pattern))) is None:
        raise ValueError(f"expected {pattern}")
    return slots


def _name_in(id: str, shape: str) -> str | None:
    """Models are known to leave out what comes before the name."""
    before, _, after = (re.escape(part).replace(r"\$index", r"\d+") for part in shape.partition("$name"))
    found = re.fullmatch(f"(?:{before})?(.+){after}", id)
    return found[1] if found else None
