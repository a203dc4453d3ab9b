"""The system prompt, messages and tools of a Messages request."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

from msgspec import Raw, Struct

from gateway_service.core.conversation import Message, Text, ToolCall, Tools
from gateway_service.core.decoding import decode, limit_depth
from gateway_service.core.notes import Note
from gateway_service.protocols.anthropic_messages.layout import MESSAGE, PART, TOOL
from gateway_service.protocols.content import (
    SentPart,
    content_of,
    loaded_tools,
    parts_of,
    required,
    text_of,
    tool_call,
    unsupported,
)
from gateway_service.protocols.images import SentImage, in_string, not_inline
from gateway_service.protocols.layouts import check_layout
from gateway_service.protocols.parameters import NULL, refusal
from gateway_service.protocols.reader import Reader
from gateway_service.protocols.tools import Function, Schema, ToolName, collect, listed

_BILLING_LINE = "x-anthropic-billing-header:"
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "mcp_toolset", "advisor")


class Block(Struct):
    """The fields of every kind of block that the model can be shown."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Raw = NULL
    tool_use_id: str | None = None
    content: Raw = NULL
    tool_name: str | None = None
    source: Raw = NULL


class Source(Struct):
    type: str
    data: Raw = NULL


class WireMessage(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]
    clear_at: Literal["never"] | None = None


Content: Any = str | list[Block] | None
Located = tuple[Block, str]


def read_system(raw: Raw, path: str, reader: Reader) -> tuple[Message, ...]:
    text = text_of(parts_of(decode(raw, Content, path), _part, path, reader), "system", reader)
    check_layout(raw, PART, path, reader)
    if text.startswith(_BILLING_LINE):
        # Its hash can differ in each request, which would make every turn a row of its own.
        text = text.partition("\n")[2]
        reader.note(Note.BILLING_LINE_REMOVED)
    return (Message("system", text),) if text else ()


def read_message(raw: Raw, path: str, reader: Reader) -> tuple[Message, ...]:
    """One message on the wire can be several: each tool result in it is a message of its own."""
    messages = _messages(decode(raw, WireMessage, path), path, reader)
    check_layout(raw, MESSAGE, path, reader)
    return messages


def _messages(message: WireMessage, path: str, reader: Reader) -> tuple[Message, ...]:
    blocks = _blocks(message.content, f"{path}.content")
    if message.role == "assistant":
        return (_reply(blocks, reader),)
    if message.role == "system" or not blocks:
        return (Message(message.role, content_of(_parts(blocks, reader), message.role, reader)),)
    messages: list[Message] = []
    for are_results, run in groupby(blocks, lambda located: located[0].type == "tool_result"):
        if are_results:
            messages += (_result(block, where, reader) for block, where in run)
        else:
            messages.append(Message("user", content_of(_parts(run, reader), "user", reader)))
    return tuple(messages)


def _blocks(content: str | list[Block], path: str) -> list[Located]:
    if isinstance(content, list):
        return [(block, f"{path}[{index}]") for index, block in enumerate(content)]
    return [(Block("text", content), path)]


def _reply(blocks: list[Located], reader: Reader) -> Message:
    reasoning, calls, others = [], [], []
    for block, path in blocks:
        match block.type:
            case "thinking":
                reasoning.append(required(block.thinking, f"{path}.thinking"))
            case "redacted_thinking":
                reader.note(Note.ENCRYPTED_REASONING_DROPPED)
            case "tool_use":
                calls.append(_call(block, path))
            case _:
                others.append((block, path))
    return Message(
        "assistant", content_of(_parts(others, reader), "assistant", reader), "".join(reasoning), tuple(calls)
    )


def _call(block: Block, path: str) -> ToolCall:
    arguments = decode(block.input, dict[str, Any], f"{path}.input")
    if not block.id or block.name is None:
        raise refusal(path, "a `tool_use` block needs an `id` and a `name`.")
    return tool_call(block.id, block.name, arguments, f"{path}.input")


def _result(block: Block, path: str, reader: Reader) -> Message:
    parts = parts_of(decode(block.content, Content, f"{path}.content"), _part, f"{path}.content", reader)
    call_id = required(block.tool_use_id, f"{path}.tool_use_id")
    return Message("tool", content_of(parts, "tool", reader), tool_call_id=call_id)


def _parts(blocks: Iterable[Located], reader: Reader) -> Iterator[SentPart]:
    return (_part(block, path, reader) for block, path in blocks)


def _part(block: Block, path: str, reader: Reader) -> SentPart:
    match block.type:
        case "text":
            return Text(required(block.text, f"{path}.text"))
        case "image":
            return SentImage(path, block.source, _base64)
        case "tool_reference":
            return Text(loaded_tools([required(block.tool_name, f"{path}.tool_name")], reader))
    raise unsupported(path, block.type, "Send text in this place, or an image as `image`.")


def _base64(raw: Raw, path: str) -> memoryview:
    source = decode(raw, Source, f"{path}.source")
    if source.type != "base64":
        raise not_inline(path, "as a source of the type `base64`")
    return in_string(source.data, path)


class Tool(Struct):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


def read_tools(raw: Raw, path: str, reader: Reader) -> Tools:
    return collect(_schemas(listed(raw, Tool, TOOL, path, reader), reader), path)


def _schemas(tools: list[tuple[Tool, str]], reader: Reader) -> Iterator[Schema]:
    for tool, path in tools:
        if tool.type is None or tool.type == "custom":
            name, description = required(tool.name, f"{path}.name"), _description(tool, path, reader)
            function = Function(name, description, tool.input_schema, tool.strict, tool.defer_loading)
            yield function.schema(f"{path}.input_schema", reader)
        elif tool.type.startswith(_HOSTED):
            reader.note(Note.HOSTED_TOOL_LEFT_OUT)
        else:
            raise unsupported(path, tool.type, "Define the tool with a `name` and an `input_schema`.")


def _description(tool: Tool, path: str, reader: Reader) -> str | None:
    if not tool.input_examples:
        return tool.description
    limit_depth(tool.input_examples, f"{path}.input_examples")
    reader.note(Note.TOOL_EXAMPLES_IN_DESCRIPTION)
    examples = json.dumps(tool.input_examples, ensure_ascii=False)
    return f"{tool.description or ''}\n\nExample inputs: {examples}".lstrip()
