"""The fields of a Messages request that are read, or that hold nothing for the model."""

from gateway_service.protocols.layouts import Fields, Kinds, Options, ToolFields

_PARTS = {
    "text": Fields("text"),
    "image": Fields("source", "transformations"),
    "tool_reference": Fields("tool_name"),
}
PART = Kinds("type", _PARTS)
_BLOCK = Kinds(
    "type",
    {
        **_PARTS,
        "thinking": Fields("thinking"),
        "redacted_thinking": Fields("data"),
        "tool_use": Fields("name", "input"),
        "tool_result": Fields("tool_use_id", "name", content=PART),
    },
)
_FORMAT = Fields("schema", "name", "description")

MESSAGE = Fields("clear_at", content=_BLOCK, output_config=Fields("effort"))
TOOL = Kinds(
    "type",
    {"custom": ToolFields("name", "description", "input_schema", "input_examples", "annotations")},
    default="custom",
)
OPTIONS = Options(
    tool_choice=Kinds(
        "type", {**dict.fromkeys(("auto", "any", "none"), Fields()), "tool": Fields("name")}, default="auto"
    ),
    output_config=Fields("effort", "task_budget", format=_FORMAT),
    output_format=_FORMAT,
)
