"""Tool definitions, in the one shape that chat templates take."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Raw, Struct

from gateway_service.core.conversation import Tools
from gateway_service.core.decoding import decode
from gateway_service.core.notes import Note
from gateway_service.protocols.layouts import Layout, check_layout
from gateway_service.protocols.parameters import free_form, refusal
from gateway_service.protocols.reader import Reader

MAX_TOOLS = 1024

T = TypeVar("T")
Schema = dict[str, Any]
ToolName = Annotated[str, Meta(min_length=1, max_length=256)]
Mode = Literal["auto", "none", "required"]


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def schema(self, path: str, reader: Reader) -> Schema:
        """`path` is that of the parameters."""
        if self.strict:
            reader.note(Note.STRICT_NOT_ENFORCED)
        if self.defer_loading:
            reader.note(Note.DEFERRED_TOOL_SHOWN)
        parameters = free_form(self.parameters or {"type": "object", "properties": {}}, path)
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


def listed(raw: Raw, shape: type[T], layout: Layout, path: str, reader: Reader) -> list[tuple[T, str]]:
    """Each tool of a list that may be null, with its path."""
    raws: list[Raw] = decode(raw, list[Raw] | None, path) or []  # type: ignore[arg-type]
    limit_tools(len(raws), path)
    tools = [(decode(one, shape, f"{path}[{index}]"), f"{path}[{index}]") for index, one in enumerate(raws)]
    check_layout(raw, layout, path, reader)
    return tools


def collect(schemas: Iterable[Schema], path: str) -> Tools:
    by_name: dict[str, Schema] = {}
    for schema in schemas:
        name = schema["function"]["name"]
        if by_name.setdefault(name, schema) != schema:
            raise refusal(path, f"two different tools are named {name!r}.")
        limit_tools(len(by_name), path)
    return Tools(tuple(by_name.values()))


def check_choice(mode: Mode, forced: str | None, tools: Tools, path: str = "tool_choice") -> None:
    if forced is not None and forced not in tools.by_name:
        raise refusal(path, f"there is no tool named {forced[:256]!r} in `tools`.")
    if mode == "required" and not tools.schemas:
        raise refusal(path, "a call is required, but `tools` has none that the model can call.")


def limit_tools(count: int, path: str) -> None:
    if count > MAX_TOOLS:
        raise refusal(path, f"there are more than {MAX_TOOLS} tools.")
