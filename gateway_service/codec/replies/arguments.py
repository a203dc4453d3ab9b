"""Reads arguments that are written one by one: between tags, or as in Python."""

import re
from contextlib import suppress
from typing import Any

from gateway_service.codec.replies.cursor import Cursor, read_value, unique
from gateway_service.codec.replies.patterns import TAG, compiled, loose
from gateway_service.codec.replies.schemas import member, typed, types_of
from gateway_service.codec.template.syntax import Syntax, fill

QUOTES = "'", '"'
# What stands before a marker that a text only speaks of.
MENTION = (" ", "`", *QUOTES)


class Arguments:
    """Text that nothing escapes ends only where the syntax can go on.

    So a value whose end is missing would swallow what follows. One that holds the start of another argument
    or call is therefore malformed.
    """

    def __init__(self, syntax: Syntax, call_head: str, call_tail: str) -> None:
        self._syntax = syntax
        head, _, self._tail = syntax.argument.partition("$value")
        self._head = compiled(head)
        self._padding = head[len(head.rstrip()) :], self._tail.removesuffix(self._tail.lstrip())
        self._is_tagged = "<" in head or bool(TAG.search(head))
        self._next = compiled(syntax.argument_separator + head)
        self._end = re.compile(_end_of_call(syntax, call_head, call_tail))
        self._call = compiled(_around_name(call_head) if self._is_tagged else call_head + head)
        self._follower = rf"\s*+(?:{loose(syntax.argument_separator + head)}|{self._end.pattern})"
        self._closers = {quote: self._closer(quote) for quote in (self._tail, *QUOTES)}
        self._passed_end = re.compile(_passed_end(head, self._tail, call_tail))
        self._bare_end = re.compile(f"{self._next.regex.pattern}|{self._end.pattern}")

    def read(self, cursor: Cursor, name: str) -> dict[str, Any]:
        parameters = cursor.tools.by_name.get(name, {}).get("parameters")
        return unique(self._pairs(cursor, parameters, parameters))

    def _pairs(self, cursor: Cursor, schema: Any, root: Any) -> list[tuple[str, Any]]:
        pairs, syntax = [], self._syntax
        while (slots := cursor.slots(self._head)) is not None:
            key = slots["key"]
            inner = member(schema, root, "properties", key)
            if key == syntax.item and inner is None:
                inner = member(schema, root, "items")
            pairs.append((key, self._value(cursor, slots, inner, root)))
            if cursor.slots(compiled(fill(self._tail, key=key))) is None:
                raise ValueError("expected the end of a value")
            if not syntax.argument_separator.strip() and not self._is_tagged:
                if not cursor.sees_match(self._head.regex):
                    cursor.take(",")
            elif cursor.slots(compiled(syntax.argument_separator)) is None:
                break
        return pairs

    def _value(self, cursor: Cursor, slots: dict[str, str], schema: Any, root: Any) -> Any:
        syntax = self._syntax
        if syntax.values in ("json", "literal"):
            return read_value(cursor, syntax.quote)
        if syntax.values != "text":
            quote = next((quote for quote in QUOTES if cursor.take(quote)), None)
            if quote is None:
                return read_value(cursor)
            text = self._unescaped(cursor, quote, root)
            return typed(text, schema, root) if syntax.values == "quoted" else text
        if not self._tail.strip():
            return self._bare(cursor, schema, root)
        if syntax.item:
            return self._nested(cursor, slots["key"], schema, root)
        text = self._text(cursor, slots["key"])
        if "type" not in slots:
            return typed(text, schema, root)
        return text if slots["type"] == syntax.string_type else _whole_value(text)

    def _unescaped(self, cursor: Cursor, quote: str, root: Any) -> str:
        """In code such as `open('a', mode='w')`, a quote ends nothing, though an argument seems to follow."""
        start, depth = cursor.at, 0
        for end in self._closers[quote].finditer(cursor.text, start):
            passed, cursor.at = cursor.text[cursor.at : end.start()], end.end()
            depth += passed.count("(") - passed.count(")")
            if depth <= 0 or not self._sees_unknown_key(cursor.text, cursor.at, root):
                return self._guarded(cursor, cursor.text[start : end.start()], quote)
        raise ValueError("expected the end of a value")

    def _sees_unknown_key(self, text: str, at: int, root: Any) -> bool:
        keys, following = member(root, root, "properties"), self._next.regex.match(text, at)
        return bool(following and isinstance(keys, dict) and self._next.slots(following)["key"] not in keys)

    def _text(self, cursor: Cursor, key: str) -> str:
        if self._syntax.verbatim and cursor.take(self._syntax.verbatim[0]):
            return self._guarded(cursor, cursor.until(self._syntax.verbatim[1]))
        closer = self._closers[self._tail]
        if "$key" in self._tail:
            closer = self._closer(fill(self._tail, key=key))
        return self._until(cursor, closer).removeprefix(self._padding[0]).removesuffix(self._padding[1])

    def _nested(self, cursor: Cursor, key: str, schema: Any, root: Any) -> Any:
        types, item = types_of(schema, root), self._syntax.item
        if types != {"string"} and cursor.sees_match(self._head.regex):
            pairs = self._pairs(cursor, schema, root)
            if types != {"object"} and all(name == item for name, _ in pairs):
                return [value for _, value in pairs]
            return unique(pairs)
        text = self._text(cursor, key)
        if text or "string" in types or (not types and key != item):
            return typed(text, schema, root)
        if "array" in types:
            return []
        return {} if "object" in types else None

    def _bare(self, cursor: Cursor, schema: Any, root: Any) -> Any:
        """A model may quote a string although its template does not."""
        start = cursor.at
        if cursor.sees(*QUOTES):
            with suppress(ValueError):
                value = read_value(cursor)
                if cursor.sees_match(self._bare_end):
                    return value
        for end in self._bare_end.finditer(cursor.text, start):
            if not self._sees_unknown_key(cursor.text, end.start(), root):
                cursor.at = end.start()
                text = cursor.text[start : cursor.at].removeprefix(self._padding[0])
                return typed(self._guarded(cursor, text.removesuffix(self._padding[1])), schema, root)
        raise ValueError("expected the end of a value")

    def _closer(self, tail: str) -> re.Pattern[str]:
        outer = rf"|\s*+{loose(self._tail)}" if self._syntax.item else ""
        return re.compile(f"{loose(tail)}(?={self._follower}{outer})")

    def _until(self, cursor: Cursor, closer: re.Pattern[str]) -> str:
        if not (end := closer.search(cursor.text, cursor.at)):
            raise ValueError("expected the end of a value")
        text, cursor.at = cursor.text[cursor.at : end.start()], end.start()
        return self._guarded(cursor, text)

    def _guarded(self, cursor: Cursor, text: str, quote: str = "") -> str:
        if self._holds_tags(cursor, text) if self._is_tagged else self._holds_python(cursor, text, quote):
            raise ValueError("a value runs into the next")
        return text

    def _holds_tags(self, cursor: Cursor, text: str) -> bool:
        for pattern in self._head, self._call:
            for found in () if pattern.is_empty else pattern.regex.finditer(text):
                is_declared = not cursor.tools.words.isdisjoint(pattern.slots(found).values())
                if is_declared or not text.endswith(MENTION, 0, found.start()):
                    return True
        return any(not text.endswith(MENTION, 0, end.start()) for end in self._passed_end.finditer(text))

    def _holds_python(self, cursor: Cursor, text: str, quote: str) -> bool:
        """Code is full of `f(a=`, so only the request's own tools and parameters count."""
        names = cursor.tools.by_name
        for name in names:
            if any(
                self._call.regex.match(text, found.start()) for found in re.finditer(re.escape(name), text)
            ):
                return True
        heads = (fill(self._syntax.argument.partition("$value")[0], key=word) for word in cursor.tools.words)
        if quote:
            return text.rpartition(quote)[0].endswith(tuple(heads))
        return any(head in text for head in heads)


def _end_of_call(syntax: Syntax, head: str, tail: str) -> str:
    if TAG.search(tail):
        return loose(tail)
    # A bracket is common in a text, so it counts only with what follows it.
    last = loose(syntax.close) + ("" if TAG.search(syntax.close) else r"\s*+(?:[<\ud800-\udfff]|\Z)")
    return rf"{loose(tail)}\s*+(?:{loose(syntax.separator + head)}|{last})".removeprefix(r"\s*+")


def _passed_end(head: str, tail: str, call_tail: str) -> str:
    """A value's end that was surely meant as one, although what follows it is damaged."""
    starts = [head.partition("$key")[0], *TAG.findall(call_tail)[:1]]
    ends = [loose(tail + start) for start in starts if start.strip("< \n")]
    if tail.startswith("\n"):
        ends.append(rf"(?<=\n){loose(tail)}\n")
    return "|".join(ends) if ends and TAG.search(tail) else "(?!)"


def _around_name(head: str) -> str:
    """The marker next to the name, which is left even where those before it are missing."""
    before, slot, after = head.partition("$name")
    starts = [found.start() for found in re.finditer("<|[\ud800-\udbff]", before)]
    return before[starts[-1] if starts else 0 :] + slot + after


def _whole_value(text: str) -> Any:
    cursor = Cursor(text)
    value = read_value(cursor)
    if not cursor.is_done():
        raise ValueError("expected one value")
    return value
