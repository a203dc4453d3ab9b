"""A Responses request, as a turn."""

from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.json import encode

from client_sdk.records import Count
from gateway_service.core import decoding
from gateway_service.core.conversation import Conversation, Message, TurnRequest
from gateway_service.core.notes import Note
from gateway_service.protocols.base import Writer
from gateway_service.protocols.content import required
from gateway_service.protocols.openai_responses.items import read_item, to_messages
from gateway_service.protocols.openai_responses.layout import OPTIONS
from gateway_service.protocols.openai_responses.tools import Toolbox, flat_name, merge, read_tools
from gateway_service.protocols.openai_responses.writer import ResponsesWriter
from gateway_service.protocols.parameters import (
    NULL,
    Body,
    Messages,
    Parameters,
    TopLogprobs,
    free_form,
    refusal,
)
from gateway_service.protocols.reader import Reader
from gateway_service.protocols.tools import Mode, Schema, check_choice


class Choice(Struct, omit_defaults=True):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Schema | None = None


class TextOptions(Struct):
    format: Format | None = None


class ResponsesBody(Body, kw_only=True):
    input: str | Messages
    instructions: Raw = NULL
    max_output_tokens: Count | None = None
    stop: list[str] | None = None
    tool_choice: Mode | Choice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    include: list[str] | None = None
    top_logprobs: TopLogprobs | None = None


_STATELESS = "Send the whole history in `input`."

PARAMETERS = Parameters(
    ResponsesBody,
    ignored=(
        *("reasoning", "context_management", "truncation", "max_tool_calls", "image", "stream_options"),
        *("metadata", "client_metadata", "user", "safety_identifier", "access_programs"),
        *("store", "storage_routing", "service_tier", "background_options"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    ),
    refused={
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "prompt": "Send its text in `instructions`.",
        "background": "Wait for the reply, or stream it.",
        "moderation": "The gateway has no moderation model.",
    },
)


def decode(body: bytes, reader: Reader) -> tuple[TurnRequest, Writer]:
    asked = PARAMETERS.decode(body)
    OPTIONS.check(body, asked, reader)
    messages, toolbox = _context(asked, reader)
    wants_logprobs = asked.top_logprobs or "message.output_text.logprobs" in (asked.include or ())
    request = TurnRequest(
        id=reader.turn_id("resp_"),
        model=asked.model,
        conversation=_conversation(asked, messages, toolbox),
        sampling=asked.sampling(asked.max_output_tokens, asked.stop),
        stream=bool(asked.stream),
        top_logprobs=(asked.top_logprobs or 0) if wants_logprobs else None,
        notes=reader.changes(),
    )
    return request, ResponsesWriter(request.id, _echo(asked, reader), toolbox.origins)


def _context(asked: ResponsesBody, reader: Reader) -> tuple[list[Message], Toolbox]:
    items = asked.input
    if isinstance(items, str):
        items = [Raw(encode({"role": "user", "content": items}))]
    pieces = reader.each(items, read_item, "input")
    messages = [*reader.one(asked.instructions, _read_instructions, "instructions")]
    messages += to_messages(pieces, reader)
    if not messages:
        raise refusal("input", "there is no message in it.")
    toolbox = reader.one(asked.tools, read_tools, "tools")
    if added := [piece.toolbox for piece in pieces if piece.toolbox]:
        reader.note(Note.TOOLS_MOVED_TO_START)
        toolbox = reader.joined([toolbox, *added], merge)
    return messages, toolbox


def _conversation(asked: ResponsesBody, messages: list[Message], toolbox: Toolbox) -> Conversation:
    mode, forced = _choice(asked.tool_choice)
    check_choice(mode, forced, toolbox.tools)
    return Conversation(
        messages=messages,
        tools=toolbox.tools,
        template_kwargs=asked.template_kwargs(),
        tool_choice=mode,
        forced_tool=forced,
        parallel_calls=asked.parallel_tool_calls is not False,
        json_schema=_json_schema(asked.text.format if asked.text else None),
    )


def _read_instructions(raw: Raw, path: str, _: Reader) -> tuple[Message, ...]:
    text = "" if raw == NULL else decoding.decode(raw, str, path)
    return (Message("system", text),) if text else ()


def _choice(choice: Mode | Choice | None) -> tuple[Mode, str | None]:
    if isinstance(choice, Choice):
        return "required", flat_name(choice.name, choice.namespace)
    return choice or "auto", None


def _json_schema(wanted: Format | None) -> Schema | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    return free_form(required(wanted.schema, "text.format.schema"), "text.format.schema")


def _echo(asked: ResponsesBody, reader: Reader) -> dict[str, Any]:
    """The parts of the request that the protocol requires of each response."""
    return {
        "model": asked.model,
        "tools": reader.one(asked.tools, _echo_tools, "tools"),
        "tool_choice": asked.tool_choice or "auto",
        "parallel_tool_calls": asked.parallel_tool_calls is not False,
    }


def _echo_tools(raw: Raw, path: str, _: Reader) -> Raw:
    """Encoded anew, since a line break would end an event."""
    tools = [] if raw == NULL else decoding.decode(raw, list[Any], path)
    return Raw(encode(tools))
