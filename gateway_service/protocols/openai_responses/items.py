"""The input items of a Responses request, as messages."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

from msgspec import Raw, Struct

from gateway_service.core.conversation import Message, Part, Role, Text, ToolCall
from gateway_service.core.decoding import decode
from gateway_service.core.notes import Note
from gateway_service.protocols.content import (
    OpenAIPart,
    SentPart,
    content_of,
    loaded_tools,
    one_reply,
    parts_of,
    required,
    spelled_call,
    text_of,
    tool_call,
    unsupported,
)
from gateway_service.protocols.images import SentImage, in_data_url
from gateway_service.protocols.layouts import check_layout
from gateway_service.protocols.openai_responses.layout import ITEM
from gateway_service.protocols.openai_responses.tools import SEARCH, Toolbox, flat_name, read_tools
from gateway_service.protocols.parameters import NULL
from gateway_service.protocols.reader import Reader


class Item(Struct):
    """The fields of every kind of item that has a meaning as text."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[OpenAIPart] | None = None
    summary: list[OpenAIPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[OpenAIPart] | None = None
    tools: Raw = NULL


class Piece(Struct, frozen=True):
    """What one item adds: a message or a part of a reply, tools, or both."""

    message: Message | None = None
    toolbox: Toolbox | None = None


def read_item(raw: Raw, path: str, reader: Reader) -> Piece:
    piece = _piece(decode(raw, Item, path), path, reader)
    check_layout(raw, ITEM, path, reader)
    return piece


def _piece(item: Item, path: str, reader: Reader) -> Piece:
    match item.type or ("message" if item.role or item.content else "item_reference"):
        case "message":
            sender = required(item.role, f"{path}.role")
            role: Role = "system" if sender == "developer" else sender
            parts = parts_of(item.content, _part, f"{path}.content", reader)
            return Piece(Message(role, content_of(parts, role, reader)))
        case "reasoning":
            return Piece(_reasoning(item, path, reader))
        case "function_call" | "custom_tool_call" | "tool_search_call":
            return Piece(Message("assistant", tool_calls=(_call(item, path),)))
        case "function_call_output" | "custom_tool_call_output":
            parts = parts_of(required(item.output, f"{path}.output"), _part, f"{path}.output", reader)
            return Piece(_result(item, content_of(parts, "tool", reader), path))
        case "tool_search_output":
            toolbox = read_tools(item.tools, f"{path}.tools", reader)
            return Piece(_result(item, loaded_tools(toolbox.origins, reader), path), toolbox)
        case "additional_tools":
            return Piece(toolbox=read_tools(item.tools, f"{path}.tools", reader))
        case other:
            raise unsupported(path, other, "Send messages, reasoning, calls and their outputs, each in full.")


def to_messages(pieces: Sequence[Piece], reader: Reader) -> list[Message]:
    """One reply travels as several items, which become one message again."""
    messages: list[Message] = []
    parts = (piece.message for piece in pieces if piece.message)
    for role, run in groupby(parts, lambda message: message.role):
        if role == "assistant":
            messages += reader.joined(list(run), _join_replies)
        else:
            messages += run
    return messages


def _join_replies(parts: Sequence[Message]) -> list[Message]:
    return list(map(one_reply, _split_replies(parts)))


def _split_replies(parts: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """A second text starts another reply, unless a call came first: its output has to follow it."""
    start = text_end = 0
    for index, part in enumerate(parts):
        if part.tool_calls:
            break
        if part.content:
            if text_end:
                yield parts[start:text_end]
                start = text_end
            text_end = index + 1
    yield parts[start:]


def _reasoning(item: Item, path: str, reader: Reader) -> Message | None:
    text = text_of(parts_of(item.content, _part, f"{path}.content", reader), "assistant", reader)
    summary = text_of(parts_of(item.summary, _part, f"{path}.summary", reader), "assistant", reader)
    if summary.strip() not in text:
        text = f"{text}\n\n{summary}" if text else summary
    if item.encrypted_content and not text:
        reader.note(Note.ENCRYPTED_REASONING_DROPPED)
    return Message("assistant", reasoning=text) if text else None


def _call(item: Item, path: str) -> ToolCall:
    call_id = required(item.call_id, f"{path}.call_id")
    name = SEARCH if item.type == "tool_search_call" else required(item.name, f"{path}.name")
    name = flat_name(name, item.namespace)
    if item.type == "custom_tool_call":
        return tool_call(call_id, name, {"input": required(item.input, f"{path}.input")}, path)
    if isinstance(item.arguments, dict):
        return tool_call(call_id, name, item.arguments, f"{path}.arguments")
    return spelled_call(call_id, name, item.arguments or "", f"{path}.arguments")


def _result(item: Item, content: str | tuple[Part, ...], path: str) -> Message:
    return Message("tool", content, tool_call_id=required(item.call_id, f"{path}.call_id"))


def _part(part: OpenAIPart, path: str, _: Reader) -> SentPart:
    match part.type:
        case "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text":
            return Text(required(part.text, f"{path}.text"))
        case "refusal":
            return Text(required(part.refusal, f"{path}.refusal"))
        case "input_image":
            return SentImage(path, part.image_url, in_data_url)
    raise unsupported(path, part.type, "Send text, or an image as `input_image`.")
