"""How a model writes tool calls, as data. It is derived from a template, built in, or given in a file."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import Struct

from gateway_service.codec.strings import map_strings
from gateway_service.core.conversation import ToolCall

SLOT = re.compile(r"\$(name|id|index|arguments|key|type|value)")
Values = Literal["json", "text", "literal", "unescaped", "quoted"]


class Syntax(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """docs/models.md explains each field, since a format file has the same."""

    before_text: str = ""
    after_text: str = ""
    open: str = ""
    other_opens: tuple[str, ...] = ()
    call: str
    other_calls: tuple[str, ...] = ()
    separator: str = ""
    close: str = ""
    id: str = ""
    argument: str = ""
    argument_separator: str = ""
    values: Values = "json"
    quote: str = ""
    string_type: str = ""
    item: str = ""
    verbatim: tuple[str, str] | None = None

    def write(self, calls: Sequence[ToolCall], escape: Callable[[str], str] = str) -> str:
        """For a template that writes no calls itself. Each call's arguments are a JSON object."""
        written = []
        for index, call in enumerate(calls):
            arguments = self._arguments(call, escape)
            if '"$arguments"' in self.call:
                arguments = _json(arguments)[1:-1]
            name, id = (escape(_json(word)[1:-1]) for word in (call.name, call.id))
            written.append(fill(self.call, name=name, id=id, index=str(index), arguments=arguments))
        return self.open + self.separator.join(written) + self.close

    def _arguments(self, call: ToolCall, escape: Callable[[str], str]) -> str:
        if self.values == "json" and not self.argument:
            return escape(call.arguments)
        arguments = map_strings(call.parsed_arguments(), escape)
        return self._pairs(arguments.items()) if self.argument else self._literal(arguments)

    def _pairs(self, pairs: Any) -> str:
        return self.argument_separator.join(
            fill(self.argument, key=key, type=self._type(value), value=self._value(value))
            for key, value in pairs
        )

    def _type(self, value: Any) -> str:
        if isinstance(value, str):
            return self.string_type
        return "false" if self.string_type == "true" else "json"

    def _value(self, value: Any) -> str:
        if self.values == "literal":
            return self._literal(value)
        if self.item and isinstance(value, dict):
            return self._pairs(value.items())
        if self.item and isinstance(value, list):
            return self._pairs((self.item, item) for item in value)
        text = value if isinstance(value, str) and self.values != "json" else _json(value)
        if self.values == "quoted" or (self.values == "unescaped" and isinstance(value, str)):
            return f'"{text}"'
        return text

    def _literal(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote if self.quote else _json(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self._literal, value))}]"
        if isinstance(value, dict):
            pairs = (
                f"{key if self.quote else _json(key)}:{self._literal(one)}" for key, one in value.items()
            )
            return f"{{{','.join(pairs)}}}"
        return _json(value) if self.quote else repr(value)


def fill(pattern: str, **slots: str) -> str:
    return SLOT.sub(lambda slot: slots.get(slot[1], slot[0]), pattern)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


HERMES = Syntax(
    after_text="\n",
    call='<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>',
    separator="\n",
)
