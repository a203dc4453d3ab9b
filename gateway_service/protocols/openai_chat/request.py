"""A Chat Completions request, as a turn."""

from typing import Literal

from msgspec import Struct

from client_sdk.records import Count
from gateway_service.core import decoding
from gateway_service.core.conversation import Conversation, TurnRequest
from gateway_service.protocols.base import Writer
from gateway_service.protocols.content import required, split_prefill
from gateway_service.protocols.openai_chat.layout import OPTIONS
from gateway_service.protocols.openai_chat.messages import read_message, read_tools
from gateway_service.protocols.openai_chat.writer import ChatWriter
from gateway_service.protocols.parameters import Body, Messages, Parameters, TopLogprobs, free_form, refusal
from gateway_service.protocols.reader import Reader
from gateway_service.protocols.tools import Mode, Schema, check_choice


class Named(Struct):
    name: str


class Choice(Struct):
    type: Literal["function"]
    function: Named


class JsonSchema(Struct):
    schema: Schema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class PrefixMark(Struct):
    prefix: bool | None = None


class ChatBody(Body, kw_only=True):
    messages: Messages
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | list[str] | None = None
    tool_choice: Mode | Choice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    stream_options: StreamOptions | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    modalities: list[Literal["text"]] | None = None


PARAMETERS = Parameters(
    ChatBody,
    ignored=(
        *("reasoning_effort", "reasoning", "thinking", "enable_thinking", "verbosity"),
        *("metadata", "user", "safety_identifier", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("session_id", "return_token_ids"),
    ),
    refused={
        "functions": "Use `tools`.",
        "function_call": "Use `tool_choice`.",
        "audio": "Replies are text.",
        "moderation": "The gateway has no moderation model.",
        "web_search_options": "Give the model a search tool that the agent runs.",
    },
)


def decode(body: bytes, reader: Reader) -> tuple[TurnRequest, Writer]:
    chat = PARAMETERS.decode(body)
    OPTIONS.check(body, chat, reader)
    stop = [chat.stop] if chat.stop and isinstance(chat.stop, str) else chat.stop
    request = TurnRequest(
        id=reader.turn_id("chatcmpl-"),
        model=chat.model,
        conversation=_conversation(chat, reader),
        sampling=chat.sampling(chat.max_completion_tokens or chat.max_tokens, stop),
        stream=bool(chat.stream),
        top_logprobs=_top_logprobs(chat),
        notes=reader.changes(),
    )
    include_usage = bool(chat.stream_options and chat.stream_options.include_usage)
    return request, ChatWriter(request.id, chat.model, include_usage=include_usage)


def _conversation(chat: ChatBody, reader: Reader) -> Conversation:
    messages, prefill = reader.each(chat.messages, read_message, "messages"), ""
    last = f"messages[{len(messages) - 1}]"
    if chat.continue_final_message or (
        messages[-1].role == "assistant" and decoding.decode(chat.messages[-1], PrefixMark, last).prefix
    ):
        messages, prefill = split_prefill(messages, last, reader)
    elif chat.add_generation_prompt is False:
        raise refusal("add_generation_prompt", "it can be false only with `continue_final_message`.")
    tools = reader.one(chat.tools, read_tools, "tools")
    mode, forced = _choice(chat.tool_choice)
    check_choice(mode, forced, tools)
    return Conversation(
        messages=messages,
        tools=tools,
        template_kwargs=chat.template_kwargs(),
        prefill=prefill,
        tool_choice=mode,
        forced_tool=forced,
        parallel_calls=chat.parallel_tool_calls is not False,
        json_schema=_json_schema(chat.response_format),
    )


def _choice(choice: Mode | Choice | None) -> tuple[Mode, str | None]:
    if isinstance(choice, Choice):
        return "required", choice.function.name
    return choice or "auto", None


def _json_schema(wanted: ResponseFormat | None) -> Schema | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    path = "response_format.json_schema"
    schema = required(required(wanted.json_schema, path).schema, f"{path}.schema")
    return free_form(schema, f"{path}.schema")


def _top_logprobs(chat: ChatBody) -> int | None:
    if chat.logprobs:
        return chat.top_logprobs or 0
    if chat.top_logprobs:
        raise refusal("top_logprobs", "it needs `logprobs` to be true.")
    return None
