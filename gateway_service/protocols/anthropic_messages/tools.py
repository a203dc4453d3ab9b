"""The tools of a Messages request."""

import json
from collections.abc import Iterator
from typing import Any

from msgspec import Raw, Struct

from gateway_service.conversation import Tools
from gateway_service.decoding import limit_depth
from gateway_service.protocols.content import required, unsupported
from gateway_service.protocols.reader import Reader
from gateway_service.protocols.tools import Function, Schema, ToolName, collect, listed

_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search_tool", "mcp_toolset", "advisor")


class Tool(Struct):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


def read_tools(raw: Raw, path: str, reader: Reader) -> Tools:
    return collect(_schemas(listed(raw, Tool, path), reader), path)


def _schemas(tools: list[tuple[Tool, str]], reader: Reader) -> Iterator[Schema]:
    for tool, path in tools:
        if tool.type is None or tool.type == "custom":
            name, description = required(tool.name, f"{path}.name"), _description(tool, path, reader)
            function = Function(name, description, tool.input_schema, tool.strict, tool.defer_loading)
            yield function.schema(f"{path}.input_schema", reader)
        elif tool.type.startswith(_HOSTED):
            reader.note("hosted_tool_left_out")
        else:
            raise unsupported(path, tool.type, "Define the tool with a `name` and an `input_schema`.")


def _description(tool: Tool, path: str, reader: Reader) -> str | None:
    if not tool.input_examples:
        return tool.description
    limit_depth(tool.input_examples, f"{path}.input_examples")
    reader.note("tool_examples_in_description")
    examples = json.dumps(tool.input_examples, ensure_ascii=False)
    return f"{tool.description or ''}\n\nExample inputs: {examples}".lstrip()
