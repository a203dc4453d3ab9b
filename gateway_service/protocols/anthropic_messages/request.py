"""A Messages request, as a turn."""

from itertools import chain
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from client_sdk.records import MAX_STOP_STRINGS, Count, StopString
from gateway_service.core.conversation import Conversation, TurnRequest
from gateway_service.protocols.anthropic_messages.layout import OPTIONS
from gateway_service.protocols.anthropic_messages.messages import read_message, read_system, read_tools
from gateway_service.protocols.anthropic_messages.writer import MessagesWriter
from gateway_service.protocols.base import Writer
from gateway_service.protocols.content import required, split_prefill
from gateway_service.protocols.parameters import NULL, Body, Messages, Parameters, free_form, refusal
from gateway_service.protocols.reader import Reader
from gateway_service.protocols.tools import Mode, Schema, check_choice


class Choice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Format(Struct):
    type: Literal["json_schema"]
    schema: Schema


class OutputConfig(Struct):
    format: Format | None = None


class Thinking(Struct):
    type: str = "disabled"


class MessagesBody(Body, kw_only=True):
    messages: Messages
    system: Raw = NULL
    max_tokens: Count | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    tool_choice: Choice | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None
    thinking: Thinking | None = None


PARAMETERS = Parameters(
    MessagesBody,
    ignored=(
        *("context_management", "compaction", "cache_control", "metadata", "diagnostics"),
        *("service_tier", "speed", "inference_geo", "billing_policy", "server_timeout_minutes"),
        *("fallbacks", "fallback_credit_token", "anthropic_version", "anthropic_beta"),
    ),
    refused={
        "container": "The gateway runs no tools.",
        "mcp_servers": "Connect to them from the agent, and send their tools in `tools`.",
        "thread": "Send the whole history in `messages`.",
        "resumption": "Send the request again.",
    },
)


def decode(body: bytes, reader: Reader) -> tuple[TurnRequest, Writer]:
    asked = _parameters(body, reader)
    request = _request(asked, reader)
    expects_thinking = asked.thinking is not None and asked.thinking.type != "disabled"
    return request, MessagesWriter(request.id, asked.model, expects_thinking=expects_thinking)


def decode_count(body: bytes, reader: Reader) -> TurnRequest:
    return _request(_parameters(body, reader), reader)


def _parameters(body: bytes, reader: Reader) -> MessagesBody:
    asked = PARAMETERS.decode(body)
    OPTIONS.check(body, asked, reader)
    return asked


def _request(asked: MessagesBody, reader: Reader) -> TurnRequest:
    return TurnRequest(
        id=reader.turn_id("msg_"),
        model=asked.model,
        conversation=_conversation(asked, reader),
        sampling=asked.sampling(asked.max_tokens, asked.stop_sequences),
        stream=bool(asked.stream),
        notes=reader.changes(),
    )


def _conversation(asked: MessagesBody, reader: Reader) -> Conversation:
    system = reader.one(asked.system, read_system, "system")
    messages, prefill = list(chain(system, *reader.each(asked.messages, read_message, "messages"))), ""
    if messages[-1].role == "assistant":
        messages, prefill = split_prefill(messages, f"messages[{len(asked.messages) - 1}]", reader)
    tools = reader.one(asked.tools, read_tools, "tools")
    choice = asked.tool_choice or Choice()
    mode, forced = _mode(choice)
    check_choice(mode, forced, tools)
    return Conversation(
        messages=messages,
        tools=tools,
        template_kwargs=asked.template_kwargs(),
        prefill=prefill,
        tool_choice=mode,
        forced_tool=forced,
        parallel_calls=not choice.disable_parallel_tool_use,
        json_schema=_json_schema(asked),
    )


def _mode(choice: Choice) -> tuple[Mode, str | None]:
    if choice.type == "tool":
        return "required", required(choice.name, "tool_choice.name")
    return "required" if choice.type == "any" else choice.type, None


def _json_schema(asked: MessagesBody) -> Schema | None:
    if asked.output_config and asked.output_config.format:
        if asked.output_format not in (None, asked.output_config.format):
            raise refusal("output_format", "it differs from `output_config.format`. Send one of them.")
        return free_form(asked.output_config.format.schema, "output_config.format.schema")
    if asked.output_format:
        return free_form(asked.output_format.schema, "output_format.schema")
    return None
