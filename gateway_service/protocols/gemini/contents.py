"""The system instruction and the contents of a Gemini request, as messages."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from msgspec import Raw

from gateway_service.core.conversation import Message, Role, Text, ToolCall
from gateway_service.core.decoding import decode
from gateway_service.protocols.content import SentPart, content_of, required, spelled, text_of, tool_call
from gateway_service.protocols.gemini.sent import Sent, camel_case, is_object
from gateway_service.protocols.images import SentImage, in_string, not_inline
from gateway_service.protocols.layouts import Fields
from gateway_service.protocols.parameters import NULL, refusal
from gateway_service.protocols.reader import Reader

_SENDERS = ("user", "model", "function", "tool", "system")
_LABELS = (
    *("thought_signature", "part_metadata", "display_name", "scheduling"),
    *("media_resolution", "media_processing", "image_metadata"),
)
_PASSED = Fields(*_LABELS, *map(camel_case, _LABELS))
_ENVELOPES = ("output", "result")
"""A response must be an object, so Google's clients put a tool's text under one of these."""


def read_system(raw: Raw, path: str, reader: Reader) -> tuple[Message, ...]:
    if is_object(raw):
        content = Sent(raw, path)
        text = text_of(chain.from_iterable(map(_shown, content.many("parts"))), "system", reader)
        content.check_rest(reader, _PASSED)
    else:
        text = "" if raw == NULL else decode(raw, str, path)
    return (Message("system", text),) if text else ()


def read_content(raw: Raw, path: str, reader: Reader) -> tuple[Message, ...]:
    """One content can be several messages, or a piece of a reply. Its calls and results may lack ids."""
    content = Sent(raw, path)
    sender, parts = content.value("role", str) or "user", content.many("parts")
    if sender not in _SENDERS:
        raise refusal(content.at("role"), f"{sender[:64]!r} is no role. Send `user`, or `model` for a reply.")
    if sender in ("function", "tool"):
        for part in parts:
            part.refuse({"text": "Send a result as a `functionResponse`, and other text as the `user`."})
    if sender == "model":
        messages: tuple[Message, ...] = (_reply(parts, reader),)
    else:
        role: Role = "system" if sender == "system" else "user"
        messages = tuple(_inputs(parts, role, reader)) or (Message(role),)
    content.check_rest(reader, _PASSED)
    return messages


def _reply(parts: list[Sent], reader: Reader) -> Message:
    thoughts: list[SentPart] = []
    said: list[SentPart] = []
    calls = []
    for part in parts:
        if part.value("thought", bool):
            thoughts += _shown(part)
        else:
            said += _shown(part)
        if call := part.one("function_call"):
            calls.append(_call(call))
        part.refuse({"function_response": "A result belongs in a content of the role `user`."})
    text, reasoning = text_of(said, "assistant", reader), text_of(thoughts, "assistant", reader)
    return Message("assistant", text, reasoning, tuple(calls))


def _call(call: Sent) -> ToolCall:
    name = required(call.value("name", str), call.at("name"))
    arguments = call.value("args", dict[str, Any]) or {}
    return tool_call(call.value("id", str) or "", name, arguments, call.at("args"))


def _inputs(parts: list[Sent], role: Role, reader: Reader) -> Iterator[Message]:
    shown: list[SentPart] = []
    for part in parts:
        part.refuse({"function_call": "Only a content of the role `model` can call tools."})
        if response := part.one("function_response"):
            if shown:
                yield Message(role, content_of(shown, role, reader))
                shown = []
            yield _result(response, reader)
        shown += _shown(part)
    if shown:
        yield Message(role, content_of(shown, role, reader))


def _result(result: Sent, reader: Reader) -> Message:
    call_id, name = result.value("id", str) or "", result.value("name", str) or ""
    if not (call_id or name):
        raise refusal(result.at("name"), "a result needs the `name` or the `id` of its call.")
    attached = list(chain.from_iterable(map(_shown, result.many("parts"))))
    response = result.value("response", dict[str, Any])
    is_blank = response is None or (attached and not response)
    text = "" if is_blank else _response_text(response, result.at("response"))
    content = content_of([Text(text), *attached], "tool", reader)
    return Message("tool", content, tool_call_id=call_id, name=name)


def _response_text(response: dict[str, Any], path: str) -> str:
    match list(response.items()):
        case [(key, str(text))] if key in _ENVELOPES:
            return text
    return spelled(response, path)


def _shown(part: Sent) -> Iterator[SentPart]:
    if (text := part.value("text", str)) is not None:
        yield Text(text)
    if blob := part.one("inline_data"):
        _check_is_image(blob, default="image/")
        yield SentImage(part.path, blob.raw("data"), in_string, any_alphabet=True)
    if file := part.one("file_data"):
        _check_is_image(file, default="")
        yield SentImage(part.path, file.raw("file_uri"), _refuse_link)


def _check_is_image(file: Sent, default: str) -> None:
    if not (file.value("mime_type", str) or default).lower().startswith("image/"):
        raise refusal(file.path, "no file but an image is supported. Inline it, as text or as an image.")


def _refuse_link(_: Raw, path: str) -> memoryview:
    raise not_inline(path, "as `inlineData`")
