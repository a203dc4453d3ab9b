"""The tools of a Responses request. The model sees every kind as a function, under one flat name."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Raw, Struct

from gateway_service.core.conversation import Tools
from gateway_service.core.notes import Note
from gateway_service.protocols.content import required, unsupported
from gateway_service.protocols.openai_responses.layout import TOOL
from gateway_service.protocols.parameters import NULL
from gateway_service.protocols.reader import Reader
from gateway_service.protocols.tools import Function, Schema, ToolName, collect, listed

SEARCH = "tool_search"
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp", SEARCH)


class InputFormat(Struct):
    syntax: str = ""
    definition: str = ""


class Tool(Struct):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: InputFormat | None = None
    execution: str | None = None
    tools: Raw = NULL


class Origin(NamedTuple):
    """What the agent calls a tool."""

    type: str
    name: str
    namespace: str | None = None


class Toolbox(Struct, frozen=True):
    tools: Tools
    origins: dict[str, Origin]


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def read_tools(raw: Raw, path: str, reader: Reader) -> Toolbox:
    origins: dict[str, Origin] = {}

    def schemas() -> Iterator[Schema]:
        for tool, namespace, where in _flattened(raw, path, reader):
            name = SEARCH if tool.type == SEARCH else required(tool.name, f"{where}.name")
            origin = Origin(tool.type, name, namespace.name if namespace else None)
            flat = flat_name(name, origin.namespace)
            origins[flat] = origin
            yield _function(tool, flat, namespace, reader).schema(f"{where}.parameters", reader)

    return Toolbox(collect(schemas(), path), origins)


def merge(boxes: Sequence[Toolbox]) -> Toolbox:
    """A later definition of a name replaces an earlier one."""
    schemas = {schema["function"]["name"]: schema for box in boxes for schema in box.tools.schemas}
    origins = {name: origin for box in boxes for name, origin in box.origins.items()}
    return Toolbox(collect(schemas.values(), "tools"), origins)


def _flattened(
    raw: Raw, path: str, reader: Reader, namespace: Tool | None = None
) -> Iterator[tuple[Tool, Tool | None, str]]:
    for tool, where in listed(raw, Tool, TOOL, path, reader):
        if tool.type in ("function", "custom") or (tool.type, tool.execution) == (SEARCH, "client"):
            yield tool, namespace, where
        elif tool.type == "namespace" and namespace is None:
            required(tool.name, f"{where}.name")
            reader.note(Note.NAMESPACE_FLATTENED)
            yield from _flattened(tool.tools, f"{where}.tools", reader, tool)
        elif tool.type.startswith(_HOSTED):
            reader.note(Note.HOSTED_TOOL_LEFT_OUT)
        else:
            raise unsupported(where, tool.type, "Use a `function` or `custom` tool.")


def _function(tool: Tool, name: str, namespace: Tool | None, reader: Reader) -> Function:
    description = "\n\n".join(filter(None, [namespace.description if namespace else "", tool.description]))
    parameters = tool.parameters
    if tool.type == "custom":
        reader.note(Note.CUSTOM_TOOL_AS_FUNCTION)
        parameters = _text_input(tool.format)
    return Function(name, description, parameters, tool.strict, tool.defer_loading)


def _text_input(wanted: InputFormat | None) -> dict[str, Any]:
    description = "The tool's whole input, as plain text."
    if wanted and wanted.definition:
        description += f" It must match this {wanted.syntax} grammar:\n{wanted.definition}"
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"]}
