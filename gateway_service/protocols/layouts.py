"""Where a protocol reads content. Content in any other field would not reach the model, so it is refused."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct, defstruct

from gateway_service.core.decoding import decode
from gateway_service.core.notes import Note
from gateway_service.protocols.parameters import Body, refusal
from gateway_service.protocols.reader import Reader

BOOKKEEPING = frozenset(
    (
        *("id", "type", "role", "object", "model", "status", "phase", "created_by", "created_at"),
        *("timestamp", "finish_reason", "stop_reason", "stop_sequence", "usage", "logprobs"),
        *("cache_control", "prompt_cache_breakpoint", "signature", "thought_signature"),
        *("agent", "message_type", "caller", "allowed_callers", "toolset_name"),
        *("metadata", "extra_content", "provider_specific_fields", "provider_data"),
        "internal_chat_message_metadata_passthrough",
        # The official clients' copies of a text or of arguments, which stand beside the original.
        *("parsed", "parsed_output", "parsed_arguments"),
    )
)
"""Passed over wherever it stands."""

LEFT_OUT = {
    "is_error": Note.ERROR_FLAG_DROPPED,
    **dict.fromkeys(("citations", "annotations"), Note.CITATIONS_DROPPED),
}
"""What the vendors define, and a chat template has no place for."""

_PAYLOADS = frozenset(
    (
        *("content", "text", "input", "output", "result", "response", "value", "data", "arguments", "args"),
        *("parameters", "input_schema", "schema", "tool_call_id", "tool_use_id", "call_id", "file_id"),
    )
)
"""Under these names even a number or an id is content."""


class Fields:
    """The fields of an object that are known. Those in `nested` hold an object, or a list of them."""

    left_out: Mapping[str, Note] = LEFT_OUT

    def __init__(self, *names: str, **nested: "Layout") -> None:
        self._known = BOOKKEEPING.union(names)
        self._nested = nested

    def check(self, fields: dict[str, Any], path: str, reader: Reader) -> None:
        for name, value in fields.items():
            if name in self._nested:
                _check_value(value, self._nested[name], f"{path}.{name}", reader)
            elif name in self._known:
                continue
            elif name in self.left_out:
                if value:
                    reader.note(self.left_out[name])
            elif _is_content(name, value):
                raise refusal(
                    f"{path}.{name[:64]}",
                    "this field has no meaning here, so the model would not see what it holds. "
                    "Move that to where the protocol defines it, or leave it out.",
                )


class ToolFields(Fields):
    left_out = LEFT_OUT | dict.fromkeys(
        ("output_schema", "outputSchema", "return", "response"), Note.OUTPUT_SCHEMA_DROPPED
    )


class Kinds:
    """Objects that a field tells apart. Any other kind is refused, or left out with a note, as it is read."""

    def __init__(self, tag: str, kinds: Mapping[str, Fields], default: str = "") -> None:
        self._tag, self._kinds, self._default = tag, kinds, default

    def check(self, fields: dict[str, Any], path: str, reader: Reader) -> None:
        kind = fields.get(self._tag) or self._default
        if isinstance(kind, str) and kind in self._kinds:
            self._kinds[kind].check(fields, path, reader)


Layout = Fields | Kinds


class Options:
    """The parameters of a request that are objects."""

    def __init__(self, **layouts: Layout) -> None:
        self._layouts = layouts
        self._shape = defstruct("Options", [(name, object, None) for name in layouts])

    def check(self, body: bytes, asked: Body, reader: Reader) -> None:
        """`asked` is the decoded `body`, which is read again only if it has such a parameter."""
        if any(isinstance(getattr(asked, name), Struct) for name in self._layouts):
            options = decode(body.removeprefix(BOM_UTF8), self._shape)
            for name, layout in self._layouts.items():
                _check_value(getattr(options, name), layout, name, reader)


def check_layout(raw: Raw, layout: Layout, path: str, reader: Reader) -> None:
    _check_value(decode(raw, object, path), layout, path, reader)


def _check_value(value: object, layout: Layout, path: str, reader: Reader) -> None:
    if isinstance(value, dict):
        layout.check(value, path, reader)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict):
                layout.check(item, f"{path}[{index}]", reader)


def _is_content(name: str, value: object) -> bool:
    if name in _PAYLOADS:
        return value not in (None, "", [], {})
    return not name.endswith(("_id", "Id")) and _holds_text(value)


def _holds_text(value: object) -> bool:
    left = [value]
    while left:
        item = left.pop()
        if isinstance(item, dict):
            left += item.values()
        elif isinstance(item, list):
            left += item
        elif isinstance(item, str) and item:
            return True
    return False
