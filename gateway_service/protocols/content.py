"""The parts of a message, which come out the same whatever protocol they came in."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Literal, TypeVar

import msgspec
from msgspec import Raw, Struct

from gateway_service.core.conversation import Message, Part, Role, Text, ToolCall, join_text
from gateway_service.core.decoding import limit_depth, limit_values
from gateway_service.core.notes import Note
from gateway_service.errors import InvalidRequest
from gateway_service.protocols.images import SentImage, take_image
from gateway_service.protocols.parameters import NULL, refusal
from gateway_service.protocols.reader import Reader

T = TypeVar("T")

SentPart = Text | SentImage

_spell = json.JSONEncoder(ensure_ascii=False).encode


class OpenAIPart(Struct):
    """A part as Chat Completions and Responses both send it."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Raw = NULL


def required(value: T | None, path: str) -> T:
    if value is None:
        raise refusal(path, "this field is required here.")
    return value


def unsupported(path: str, kind: str, advice: str) -> InvalidRequest:
    return refusal(f"{path}.type", f"{kind[:64]!r} is not supported. {advice}")


def parts_of(
    content: str | Sequence[T] | None,
    read_part: Callable[[T, str, Reader], SentPart],
    path: str,
    reader: Reader,
) -> Iterable[SentPart]:
    """`content` is a text, or a list of parts in a protocol's own shape."""
    if content is None or isinstance(content, str):
        return [Text(content or "")]
    return (read_part(part, f"{path}[{index}]", reader) for index, part in enumerate(content))


def content_of(sent: Iterable[SentPart], role: Role, reader: Reader) -> str | tuple[Part, ...]:
    """Texts that stand side by side become one."""
    parts = [part if isinstance(part, Text) else take_image(part, role, reader) for part in sent]
    if all(isinstance(part, Text) for part in parts):
        return _joined(parts, role)
    content: list[Part] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, Text)):
        if not is_text:
            content += run
        elif text := _joined(run, role):
            content.append(Text(text))
    return tuple(content)


def text_of(sent: Iterable[SentPart], role: Literal["system", "assistant"], reader: Reader) -> str:
    """For the roles that take no image."""
    return _joined(
        (part if isinstance(part, Text) else take_image(part, role, reader) for part in sent), role
    )


def _joined(parts: Iterable[Part], role: Role) -> str:
    return join_text((part.text for part in parts if isinstance(part, Text)), role)


def one_reply(pieces: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        "".join(piece.text for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        tuple(call for piece in pieces for call in piece.tool_calls),
    )


def spelled(value: object, path: str) -> str:
    limit_depth(value, path)
    return _spell(value)


def tool_call(call_id: str, name: str, arguments: object, path: str) -> ToolCall:
    """Arguments get one spelling, since some protocols carry them as text and some as an object."""
    return ToolCall(call_id, name, spelled(arguments, path))


def spelled_call(call_id: str, name: str, arguments: str, path: str) -> ToolCall:
    """A call whose arguments came as text. Text that is no JSON stays as it is."""
    data = arguments.encode() or b"{}"
    limit_values(data, path)
    try:
        return tool_call(call_id, name, msgspec.json.decode(data), path)
    except (msgspec.DecodeError, RecursionError):
        return ToolCall(call_id, name, arguments)


def loaded_tools(names: Iterable[str], reader: Reader) -> str:
    """The text that stands for the result of a search for tools."""
    reader.note(Note.TOOL_SEARCH_RESULT_AS_TEXT)
    return f"Tools loaded: {', '.join(names) or 'none'}"


def split_prefill(messages: list[Message], path: str, reader: Reader) -> tuple[list[Message], str]:
    """The history, and the text of its last message, which the reply is to continue."""
    *history, last = messages
    if last.role != "assistant" or last.tool_calls:
        raise refusal(path, "only an assistant message without tool calls can be continued.")
    if not history:
        raise refusal(path, "a message must come before the one to continue.")
    if last.reasoning:
        reader.note(Note.PREFILL_REASONING_DROPPED)
    return history, last.text
