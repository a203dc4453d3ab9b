"""The tools of a Gemini request, and the choice among them."""

from collections.abc import Iterator

from msgspec import Raw

from gateway_service.core.conversation import Tools
from gateway_service.core.notes import Note
from gateway_service.protocols.content import required
from gateway_service.protocols.gemini.schemas import take_schema
from gateway_service.protocols.gemini.sent import Sent, items_of, objects_in
from gateway_service.protocols.layouts import ToolFields
from gateway_service.protocols.parameters import refusal
from gateway_service.protocols.reader import Reader
from gateway_service.protocols.tools import (
    Function,
    Mode,
    Schema,
    ToolName,
    check_choice,
    collect,
    limit_tools,
)

_HOSTED = (
    *("google_search", "google_search_retrieval", "enterprise_web_search", "exa_ai_search"),
    *("parallel_ai_search", "url_context", "code_execution", "file_search", "google_maps", "retrieval"),
)
_REFUSED = {
    "computer_use": "Declare its actions in `functionDeclarations`.",
    "mcp_servers": "Connect to them from the agent, and send their tools in `functionDeclarations`.",
}
_PASSED = ToolFields("behavior")
_MODES: dict[str, Mode] = {
    "MODE_UNSPECIFIED": "auto",
    "AUTO": "auto",
    "ANY": "required",
    "NONE": "none",
    "VALIDATED": "auto",
}
_MODE_NUMBERS: dict[object, str] = dict(enumerate(_MODES))
"""`google-generativeai` sends these in place of the names."""


def read_tools(raw: Raw, path: str, reader: Reader) -> Tools:
    raws = items_of(raw, path)
    limit_tools(len(raws), path)
    return collect((schema for tool in objects_in(raws, path) for schema in _schemas(tool, reader)), path)


def _schemas(tool: Sent, reader: Reader) -> Iterator[Schema]:
    tool.refuse(_REFUSED)
    if tool.skip(*_HOSTED):
        reader.note(Note.HOSTED_TOOL_LEFT_OUT)
    for declared in tool.many("function_declarations"):
        name = required(declared.value("name", ToolName), declared.at("name"))
        parameters = take_schema(declared, "parameters", "parameters_json_schema")
        if declared.skip("response_json_schema"):
            reader.note(Note.OUTPUT_SCHEMA_DROPPED)
        function = Function(name, declared.value("description", str), parameters)
        yield function.schema(declared.at("parameters"), reader)
    # A tool of Google's own is an empty object under its name, which would pass for no content.
    tool.refuse_rest()
    tool.check_rest(reader, _PASSED)


def read_choice(config: Sent | None, tools: Tools, reader: Reader) -> tuple[Mode, str | None]:
    """The mode, and the one tool that must be called."""
    if config is None:
        return "auto", None
    config.skip("retrieval_config")
    calling = config.one("function_calling_config")
    choice = _choice(calling, tools, reader) if calling else ("auto", None)
    config.check_rest(reader)
    return choice


def _choice(calling: Sent, tools: Tools, reader: Reader) -> tuple[Mode, str | None]:
    sent = calling.value("mode", str | int) or "AUTO"
    word = _MODE_NUMBERS.get(sent, str(sent).upper())
    if word not in _MODES:
        raise refusal(calling.at("mode"), f"{word[:64]!r} is not AUTO, ANY, NONE or VALIDATED.")
    if word == "VALIDATED":
        reader.note(Note.STRICT_NOT_ENFORCED)
    mode, allowed = _MODES[word], calling.value("allowed_function_names", list[str]) or []
    for name in allowed or [None]:
        check_choice(mode, name, tools, calling.path)
    if mode == "required" and len(set(allowed)) == 1:
        return mode, allowed[0]
    if mode != "none" and allowed and set(allowed) != tools.by_name.keys():
        problem = "it can name all the tools, or one with the mode ANY. Leave the others out of `tools`."
        raise refusal(calling.at("allowed_function_names"), problem)
    return mode, None
