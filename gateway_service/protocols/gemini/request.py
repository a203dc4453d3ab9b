"""A Gemini request, as a turn."""

from codecs import BOM_UTF8
from itertools import chain
from typing import Any, Literal

from msgspec import structs

from client_sdk.records import AgentName, Count, Sampling
from gateway_service.core import decoding
from gateway_service.core.conversation import Conversation, Message, TurnRequest
from gateway_service.protocols.base import Writer
from gateway_service.protocols.content import split_prefill
from gateway_service.protocols.gemini.contents import read_content, read_system
from gateway_service.protocols.gemini.history import to_messages
from gateway_service.protocols.gemini.schemas import take_schema
from gateway_service.protocols.gemini.sent import Sent, is_object
from gateway_service.protocols.gemini.tools import read_choice, read_tools
from gateway_service.protocols.gemini.writer import ARRAY, EVENTS, GeminiWriter
from gateway_service.protocols.parameters import Messages, TopLogprobs, free_form, refusal
from gateway_service.protocols.reader import Reader
from gateway_service.protocols.tools import Schema

_IGNORED = ("model", "safety_settings", "labels", "service_tier", "store", "cache_control")
_REFUSED = {
    "cached_content": "Send the whole history in `contents`.",
    "continuation_token": "Send the request again.",
}
_IGNORED_IN_CONFIG = ("media_resolution", "enable_enhanced_civic_answers")
_REFUSED_IN_CONFIG = {
    **dict.fromkeys(("speech_config", "image_config"), "Replies are text."),
    "audio_transcription_config": "The gateway takes no audio.",
    "response_format": "Use `responseJsonSchema`.",
    "chat_template_kwargs": "Send it beside `generationConfig`, as a client's `extra_body` does.",
}
_SAMPLING_NAMES = {"max_tokens": "max_output_tokens", "stop": "stop_sequences"}
_SAMPLING = structs.fields(Sampling)


def decode(body: bytes, reader: Reader) -> tuple[TurnRequest, Writer]:
    request, shows_thoughts = _request(Sent(body.removeprefix(BOM_UTF8)), reader)
    alt = reader.url_params.get("alt") or reader.url_params.get("$alt", "")
    framing = EVENTS if alt.partition(";")[0] == "sse" else ARRAY
    return request, GeminiWriter(request.id, request.model, framing, shows_thoughts=shows_thoughts)


def decode_stream(body: bytes, reader: Reader) -> tuple[TurnRequest, Writer]:
    request, writer = decode(body, reader)
    return structs.replace(request, stream=True), writer


def decode_count(body: bytes, reader: Reader) -> TurnRequest:
    asked = Sent(body.removeprefix(BOM_UTF8))
    if inner := asked.one("generate_content_request"):
        asked.refuse({"contents": "Send them inside `generateContentRequest`, or without it."})
        asked.skip("model")
        asked.refuse_rest()
    return _request(inner or asked, reader, only_counts=True)[0]


def _request(asked: Sent, reader: Reader, *, only_counts: bool = False) -> tuple[TurnRequest, bool]:
    """With whether the agent wants to see thoughts."""
    config = asked.one("generation_config") or Sent(b"{}", asked.at("generation_config"))
    _check_unused(asked, config)
    shows_thoughts = _shows_thoughts(config.one("thinking_config"))
    request = TurnRequest(
        id=reader.turn_id("gen-"),
        model=decoding.convert(reader.url_params["model"].removeprefix("models/"), AgentName, "model"),
        sampling=_sampling(asked, config),
        top_logprobs=_top_logprobs(config),
        conversation=_conversation(asked, config, reader, only_counts),
        notes=reader.changes(),
    )
    config.refuse_rest()
    asked.refuse_rest()
    return request, shows_thoughts


def _shows_thoughts(thinking: Sent | None) -> bool:
    if thinking is None:
        return False
    shows = thinking.value("include_thoughts", bool)
    thinking.skip("thinking_budget", "thinking_level")
    thinking.refuse_rest()
    return bool(shows)


def _check_unused(asked: Sent, config: Sent) -> None:
    asked.skip(*_IGNORED)
    asked.refuse(_REFUSED)
    config.skip(*_IGNORED_IN_CONFIG)
    config.refuse(_REFUSED_IN_CONFIG)
    config.value("response_modalities", list[Literal["TEXT", "Text", "text", 1]])
    if config.number("candidate_count", Count) not in (None, 1):
        problem = "only 1 is supported. Send the request once for each reply."
        raise refusal(config.at("candidate_count"), problem)


def _sampling(asked: Sent, config: Sent) -> Sampling:
    """A client's `extra_body` puts a parameter beside `generationConfig`."""
    values = {}
    for field in _SAMPLING:
        name = _SAMPLING_NAMES.get(field.name, field.name)
        inside, beside = config.number(name, field.type), asked.number(name, field.type)
        if None not in (inside, beside) and inside != beside:
            raise refusal(asked.at(name), f"it differs from `{config.at(name)}`. Send one of them.")
        values[field.name] = beside if inside is None else inside
    return Sampling(**values | {"stop": values["stop"] or None})


def _top_logprobs(config: Sent) -> int | None:
    alternatives: int = config.number("logprobs", TopLogprobs) or 0
    if config.value("response_logprobs", bool):
        return alternatives
    if alternatives:
        raise refusal(config.at("logprobs"), "it needs `responseLogprobs` to be true.")
    return None


def _conversation(asked: Sent, config: Sent, reader: Reader, only_counts: bool) -> Conversation:
    messages, prefill = _messages(asked, reader, only_counts)
    tools = reader.one(asked.raw("tools"), read_tools, asked.at("tools"))
    mode, forced = read_choice(asked.one("tool_config"), tools, reader)
    template_kwargs = asked.value("chat_template_kwargs", dict[str, Any]) or {}
    return Conversation(
        messages=messages,
        tools=tools,
        template_kwargs=free_form(template_kwargs, asked.at("chat_template_kwargs")),
        prefill=prefill,
        tool_choice=mode,
        forced_tool=forced,
        json_schema=_json_schema(config),
    )


def _messages(asked: Sent, reader: Reader, only_counts: bool) -> tuple[list[Message], str]:
    """With the text that the reply is to continue."""
    system = reader.one(asked.raw("system_instruction"), read_system, asked.at("system_instruction"))
    raw, path = asked.raw("contents"), asked.at("contents")
    contents = [raw] if is_object(raw) else decoding.decode(raw, Messages, path)
    messages = to_messages(chain(system, *reader.each(contents, read_content, path)), reader)
    last = messages[-1]
    # Agents count any stretch of their history, also one that no reply could continue.
    if last.role != "assistant" or (only_counts and (last.tool_calls or len(messages) == 1)):
        return messages, ""
    return split_prefill(messages, f"{path}[{len(contents) - 1}]", reader)


def _json_schema(config: Sent) -> Schema | None:
    media_type = config.value("response_mime_type", str)
    if media_type not in (None, "", "text/plain", "application/json"):
        problem = "only text/plain and application/json are supported. The latter takes an enum's schema too."
        raise refusal(config.at("response_mime_type"), problem)
    schema = take_schema(config, "response_schema", "response_json_schema")
    if schema is None and media_type == "application/json":
        return {"type": "object"}
    return schema
