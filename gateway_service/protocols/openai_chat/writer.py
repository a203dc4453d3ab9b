"""A reply as a chat completion or as its chunks, and the list of models."""

import time
from typing import Any

from msgspec.json import encode

from gateway_service.core.conversation import Delta, Event, Reply, Started, ToolCall
from gateway_service.errors import GatewayError
from gateway_service.protocols.wire import (
    EVENT_STREAM,
    HOLE,
    data_event,
    openai_error_body,
    openai_logprob,
    splice_format,
)

_DONE = b"data: [DONE]\n\n"


class ChatWriter:
    stream_type = EVENT_STREAM

    def __init__(self, turn_id: str, model: str, *, include_usage: bool) -> None:
        self._head = {"id": turn_id, "created": int(time.time()), "model": model}
        self._include_usage = include_usage
        self._formats: dict[str, bytes] = {}

    def whole(self, reply: Reply) -> bytes:
        said = reply.message
        message: dict[str, Any] = {"role": "assistant", "content": said.text}
        if said.reasoning:
            message["reasoning_content"] = said.reasoning
        if said.tool_calls:
            message |= {"content": said.text or None, "tool_calls": list(map(_call, said.tool_calls))}
        choice = {"index": 0, "message": message, **_ending(reply)}
        return encode(
            {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        )

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            return self._formats[event.field] % encode(event.text)
        return self._start() if isinstance(event, Started) else self._end(event)

    def keep_alive(self) -> bytes:
        return self._delta({})

    def failure(self, error: GatewayError, status: int) -> bytes:
        return b"data: %b\n\n%b" % (openai_error_body(error, status), _DONE)

    def _start(self) -> bytes:
        self._formats["content"] = splice_format(self._delta({"content": HOLE}))
        self._formats["reasoning"] = splice_format(self._delta({"reasoning_content": HOLE}))
        return self._delta({"role": "assistant", "content": ""})

    def _end(self, reply: Reply) -> bytes:
        calls = enumerate(reply.message.tool_calls)
        chunks = [self._delta({"tool_calls": [{"index": index, **_call(call)}]}) for index, call in calls]
        chunks.append(self._chunk([{"index": 0, "delta": {}, **_ending(reply)}]))
        if self._include_usage:
            chunks.append(self._chunk([], usage=_usage(reply)))
        return b"".join([*chunks, _DONE])

    def _delta(self, delta: dict[str, Any]) -> bytes:
        return self._chunk([{"index": 0, "delta": delta, "finish_reason": None}])

    def _chunk(self, choices: list[dict[str, Any]], **more: object) -> bytes:
        return data_event({**self._head, "object": "chat.completion.chunk", "choices": choices, **more})


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _ending(reply: Reply) -> dict[str, Any]:
    logprobs = None if reply.logprobs is None else {"content": list(map(openai_logprob, reply.logprobs))}
    return {"logprobs": logprobs, "finish_reason": reply.finish_reason}


def _usage(reply: Reply) -> dict[str, Any]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }


def models_body(max_tokens: dict[str, int | None], context_length: int) -> bytes:
    """With the fields of both OpenAI's list and Anthropic's, which share a route."""
    openai = {"object": "model", "created": 0, "owned_by": "rollout-gateway", "max_model_len": context_length}
    anthropic = {
        "type": "model",
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context_length,
    }
    names = list(max_tokens)
    data = [
        {"id": name, "display_name": name, "max_tokens": limit, **openai, **anthropic}
        for name, limit in max_tokens.items()
    ]
    return encode(
        {"object": "list", "data": data, "has_more": False, "first_id": names[0], "last_id": names[-1]}
    )
