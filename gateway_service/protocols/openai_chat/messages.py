"""The messages and tools of a Chat Completions request."""

from itertools import chain
from typing import Any, Literal

from msgspec import Raw, Struct

from gateway_service.core.conversation import Message, Role, Text, Tools
from gateway_service.core.decoding import decode
from gateway_service.core.notes import Note
from gateway_service.protocols.content import (
    OpenAIPart,
    SentPart,
    content_of,
    parts_of,
    required,
    spelled_call,
    unsupported,
)
from gateway_service.protocols.images import SentImage, in_data_url
from gateway_service.protocols.layouts import check_layout
from gateway_service.protocols.openai_chat.layout import MESSAGE, TOOL
from gateway_service.protocols.parameters import NULL, refusal
from gateway_service.protocols.reader import Reader
from gateway_service.protocols.tools import Function, Schema, collect, listed


class ImageUrl(Struct):
    url: Raw = NULL


class Called(Struct):
    name: str
    arguments: str = ""


class Call(Struct):
    id: str
    function: Called


class Thought(Struct):
    """A piece of reasoning, as OpenRouter and LiteLLM list it."""

    text: str | None = None
    summary: str | None = None
    thinking: str | None = None
    data: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[OpenAIPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Thought] | None = None
    thinking_blocks: list[Thought] | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None


class Tool(Struct):
    type: str = "function"
    function: Function | None = None


def read_message(raw: Raw, path: str, reader: Reader) -> Message:
    sent = decode(raw, ChatMessage, path)
    message = _reply(sent, path, reader) if sent.role == "assistant" else _input(sent, path, reader)
    check_layout(raw, MESSAGE, path, reader)
    return message


def read_tools(raw: Raw, path: str, reader: Reader) -> Tools:
    tools = listed(raw, Tool, TOOL, path, reader)
    return collect((_schema(tool, where, reader) for tool, where in tools), path)


def _input(message: ChatMessage, path: str, reader: Reader) -> Message:
    if message.tool_calls:
        raise refusal(f"{path}.tool_calls", "only an assistant message can call tools.")
    role: Role = "system" if message.role == "developer" else message.role
    call_id = required(message.tool_call_id, f"{path}.tool_call_id") if role == "tool" else ""
    content = content_of(parts_of(message.content, _part, f"{path}.content", reader), role, reader)
    return Message(role, content, tool_call_id=call_id, name=message.name or "")


def _reply(message: ChatMessage, path: str, reader: Reader) -> Message:
    if message.function_call:
        raise refusal(f"{path}.function_call", "not supported. Use `tool_calls`.")
    if message.audio:
        raise refusal(f"{path}.audio", "not supported. Send text.")
    calls = tuple(
        spelled_call(call.id, call.function.name, call.function.arguments, f"{path}.tool_calls[{index}]")
        for index, call in enumerate(message.tool_calls or ())
    )
    parts = parts_of(message.content, _part, f"{path}.content", reader)
    content = content_of(chain(parts, [Text(message.refusal or "")]), "assistant", reader)
    return Message("assistant", content, _reasoning(message, path, reader), calls, name=message.name or "")


def _reasoning(message: ChatMessage, path: str, reader: Reader) -> str:
    """Servers differ in where they put it, so some agents send it in several fields."""
    texts = {"reasoning_content": message.reasoning_content or "", "reasoning": message.reasoning or ""}
    is_encrypted = False
    for field in ("reasoning_details", "thinking_blocks"):
        thoughts: list[Thought] = getattr(message, field) or []
        texts[field] = "".join(
            text or "" for one in thoughts for text in (one.summary, one.text, one.thinking)
        )
        is_encrypted = is_encrypted or any(one.data for one in thoughts)
    if is_encrypted:
        reader.note(Note.ENCRYPTED_REASONING_DROPPED)
    return _one_text(texts, path)


def _one_text(texts: dict[str, str], path: str) -> str:
    first = max(texts, key=lambda field: bool(texts[field].strip()))
    words = "".join(texts[first].split())
    for field, text in texts.items():
        if "".join(text.split()) not in words:
            raise refusal(f"{path}.{field}", f"it differs from `{first}`. Send the reasoning in one field.")
    return texts[first]


def _part(part: OpenAIPart, path: str, _: Reader) -> SentPart:
    match part.type:
        case "text":
            return Text(required(part.text, f"{path}.text"))
        case "refusal":
            return Text(required(part.refusal, f"{path}.refusal"))
        case "image_url":
            return SentImage(path, part.image_url, _base64)
    raise unsupported(path, part.type, "Send text, or an image as `image_url`.")


def _base64(image_url: Raw, path: str) -> memoryview:
    """Some clients give the URL bare."""
    if bytes(memoryview(image_url)[:1]) == b"{":
        image_url = decode(image_url, ImageUrl, f"{path}.image_url").url
    return in_data_url(image_url, path)


def _schema(tool: Tool, path: str, reader: Reader) -> Schema:
    if tool.type != "function":
        raise unsupported(path, tool.type, "Use a `function` tool.")
    return required(tool.function, f"{path}.function").schema(f"{path}.function.parameters", reader)
