"""A reply as an Anthropic message, or as its events."""

from typing import Any

from msgspec.json import encode

from gateway_service.core.conversation import Delta, Event, Reply, Started, ToolCall
from gateway_service.errors import GatewayError
from gateway_service.protocols.wire import EVENT_STREAM, HOLE, named_event, splice_format

_BLOCKS = {"reasoning": "thinking", "content": "text"}
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    410: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def count_body(tokens: int) -> bytes:
    return encode({"input_tokens": tokens})


def error_body(error: GatewayError, status: int) -> bytes:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return encode({"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}})


class MessagesWriter:
    stream_type = EVENT_STREAM

    def __init__(self, turn_id: str, model: str, *, expects_thinking: bool) -> None:
        self._head = {"id": turn_id, "type": "message", "role": "assistant", "model": model}
        # Clients expect a signature on thinking. Nothing checks it when it comes back.
        self._signature = turn_id
        self._expects_thinking = expects_thinking
        self._index = -1
        self._open = ""
        self._format = b""

    def whole(self, reply: Reply) -> bytes:
        said = reply.message
        blocks: list[dict[str, Any]] = []
        if said.reasoning:
            blocks.append({"type": "thinking", "thinking": said.reasoning, "signature": self._signature})
        if said.text or not (said.reasoning or said.tool_calls):
            blocks.append({"type": "text", "text": said.text})
        blocks += (_tool_use(call, call.parsed_arguments()) for call in said.tool_calls)
        usage = _usage(reply.prompt_tokens, reply.completion_tokens)
        return encode({**self._head, "content": blocks, **_ending(reply), "usage": usage})

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            opening = b"" if event.field == self._open else self._switch(event.field)
            return opening + self._format % encode(event.text)
        return self._start(event) if isinstance(event, Started) else self._end(event)

    def keep_alive(self) -> bytes:
        """An empty delta, since Claude Code does not take a `ping` for progress."""
        thinking = self._open == "reasoning" if self._open else self._expects_thinking
        return self.event(Delta("reasoning" if thinking else "content", ""))

    def failure(self, error: GatewayError, status: int) -> bytes:
        return b"event: error\ndata: %b\n\n" % error_body(error, status)

    def _start(self, started: Started) -> bytes:
        unfinished = {"stop_reason": None, "stop_sequence": None, "usage": _usage(started.prompt_tokens, 0)}
        return named_event("message_start", message={**self._head, "content": [], **unfinished})

    def _end(self, reply: Reply) -> bytes:
        calls = reply.message.tool_calls
        events = [b"" if self._open or calls else self._switch("content"), self._close()]
        for call in calls:
            events.append(self._begin(_tool_use(call, {})))
            events.append(self._delta(type="input_json_delta", partial_json=call.arguments))
            events.append(named_event("content_block_stop", index=self._index))
        usage = _usage(reply.prompt_tokens, reply.completion_tokens)
        events.append(named_event("message_delta", delta=_ending(reply), usage=usage))
        return b"".join([*events, named_event("message_stop")])

    def _switch(self, field: str) -> bytes:
        kind = _BLOCKS[field]
        unsigned = {"signature": ""} if kind == "thinking" else {}
        events = self._close() + self._begin({"type": kind, kind: "", **unsigned})
        self._open, self._format = field, splice_format(self._delta(type=f"{kind}_delta", **{kind: HOLE}))
        return events

    def _begin(self, block: dict[str, Any]) -> bytes:
        self._index += 1
        return named_event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> bytes:
        stop = named_event("content_block_stop", index=self._index) if self._open else b""
        if self._open == "reasoning":
            return self._delta(type="signature_delta", signature=self._signature) + stop
        return stop


def _tool_use(call: ToolCall, arguments: object) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(reply: Reply) -> dict[str, str | None]:
    if reply.finish_reason == "stop" and reply.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    return {"stop_reason": _STOP_REASONS[reply.finish_reason], "stop_sequence": None}


def _usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    # Agents add the three input counts up, and `message_start` goes out before the cache's share is known.
    no_cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {"input_tokens": prompt_tokens, **no_cache, "output_tokens": completion_tokens}
