"""The fields of a Chat Completions request that are read, or that hold nothing for the model."""

from gateway_service.protocols.layouts import Fields, Kinds, Options, ToolFields

_PART = Kinds(
    "type", {"text": Fields("text"), "refusal": Fields("refusal"), "image_url": Fields("image_url", "uuid")}
)
_CALL = Fields("call_id", function=Fields("name", "arguments"))
_THOUGHT = Fields("text", "summary", "thinking", "data", "format")

MESSAGE = Kinds(
    "role",
    {
        **dict.fromkeys(("system", "developer", "user"), Fields("name", content=_PART)),
        "tool": Fields("name", "tool_name", "tool_call_id", content=_PART),
        "assistant": Fields(
            *("name", "refusal", "reasoning_content", "reasoning", "extra"),
            content=_PART,
            tool_calls=_CALL,
            reasoning_details=_THOUGHT,
            thinking_blocks=_THOUGHT,
        ),
    },
)
TOOL = ToolFields(function=ToolFields("name", "description", "parameters", "annotations"))
OPTIONS = Options(
    tool_choice=Fields(function=Fields("name")),
    response_format=Kinds(
        "type",
        {
            **dict.fromkeys(("text", "json_object"), Fields()),
            "json_schema": Fields(json_schema=Fields("name", "description", "schema")),
        },
    ),
)
