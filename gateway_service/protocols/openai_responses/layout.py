"""The fields of a Responses request that are read, or that hold nothing for the model."""

from gateway_service.protocols.layouts import Fields, Kinds, Options, ToolFields

_PART = Kinds(
    "type",
    {
        **dict.fromkeys(
            ("input_text", "output_text", "text", "reasoning_text", "summary_text"), Fields("text")
        ),
        "refusal": Fields("refusal"),
        "input_image": Fields("image_url", "file_id", "detail"),
    },
)
_OF_A_CALL = ("call_id", "name", "namespace")
_OF_A_TOOL = ("name", "description", "annotations")

ITEM = Kinds(
    "type",
    {
        "message": Fields(content=_PART),
        "reasoning": Fields("encrypted_content", "format", content=_PART, summary=_PART),
        "function_call": Fields(*_OF_A_CALL, "arguments"),
        "custom_tool_call": Fields(*_OF_A_CALL, "input"),
        "tool_search_call": Fields("call_id", "namespace", "execution", "arguments"),
        "function_call_output": Fields(*_OF_A_CALL, output=_PART),
        "custom_tool_call_output": Fields(*_OF_A_CALL, output=_PART),
        "tool_search_output": Fields("call_id", "execution", "tools"),
        "additional_tools": Fields("tools"),
    },
    default="message",
)
TOOL = Kinds(
    "type",
    {
        "function": ToolFields(*_OF_A_TOOL, "parameters"),
        "custom": ToolFields(*_OF_A_TOOL, format=Fields("syntax", "definition")),
        "tool_search": ToolFields("description", "parameters", "execution"),
        "namespace": Fields(*_OF_A_TOOL, "tools"),
    },
)
_FORMAT = Kinds(
    "type",
    {
        **dict.fromkeys(("text", "json_object"), Fields()),
        "json_schema": Fields("name", "description", "schema"),
    },
)
OPTIONS = Options(tool_choice=Fields("name", "namespace"), text=Fields("verbosity", format=_FORMAT))
