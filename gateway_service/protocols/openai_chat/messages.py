"""The messages and tools of a Chat Completions request."""

from typing import Any, Literal

from msgspec import Raw, Struct

from gateway_service.core.conversation import Message, Role, Tools
from gateway_service.core.decoding import decode
from gateway_service.protocols.content import join_text, required, spelled_call, unsupported
from gateway_service.protocols.parameters import refusal
from gateway_service.protocols.reader import Reader
from gateway_service.protocols.tools import Function, Schema, collect, listed


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Called(Struct):
    name: str
    arguments: str = ""


class Call(Struct):
    id: str
    function: Called


class ChatMessage(Struct):
    """Other fields pass: clients echo a reply with bookkeeping of their own."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None


class Tool(Struct):
    type: str = "function"
    function: Function | None = None


def read_message(raw: Raw, path: str, reader: Reader) -> Message:
    message = decode(raw, ChatMessage, path)
    if message.role == "assistant":
        return _reply(message, path, reader)
    if message.tool_calls:
        raise refusal(f"{path}.tool_calls", "only an assistant message can call tools.")
    role: Role = "system" if message.role == "developer" else message.role
    call_id = required(message.tool_call_id, f"{path}.tool_call_id") if role == "tool" else ""
    text = _text(message.content, role, path, reader)
    return Message(role, text, tool_call_id=call_id, name=message.name or "")


def read_tools(raw: Raw, path: str, reader: Reader) -> Tools:
    return collect((_schema(tool, where, reader) for tool, where in listed(raw, Tool, path)), path)


def _reply(message: ChatMessage, path: str, reader: Reader) -> Message:
    if message.function_call:
        raise refusal(f"{path}.function_call", "not supported. Use `tool_calls`.")
    if message.audio:
        raise refusal(f"{path}.audio", "not supported. Send text.")
    calls = tuple(
        spelled_call(call.id, call.function.name, call.function.arguments, f"{path}.tool_calls[{index}]")
        for index, call in enumerate(message.tool_calls or ())
    )
    text = _text(message.content, "assistant", path, reader) + (message.refusal or "")
    reasoning = message.reasoning_content or message.reasoning or ""
    return Message("assistant", text, reasoning, calls, name=message.name or "")


def _text(content: str | list[Part] | None, role: Role, path: str, reader: Reader) -> str:
    if not isinstance(content, list):
        return content or ""
    parts = (_part(part, f"{path}.content[{index}]", reader) for index, part in enumerate(content))
    return join_text(parts, role)


def _part(part: Part, path: str, reader: Reader) -> str:
    match part.type:
        case "text":
            return required(part.text, f"{path}.text")
        case "refusal":
            return required(part.refusal, f"{path}.refusal")
        case "image_url":
            return reader.image(path)
    raise unsupported(path, part.type, "Send text.")


def _schema(tool: Tool, path: str, reader: Reader) -> Schema:
    if tool.type != "function":
        raise unsupported(path, tool.type, "Use a `function` tool.")
    return required(tool.function, f"{path}.function").schema(f"{path}.function.parameters", reader)
