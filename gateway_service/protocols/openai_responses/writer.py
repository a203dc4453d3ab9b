"""A reply as a response, or as its events."""

import time
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from msgspec.json import encode

from gateway_service.core.conversation import Delta, Event, Reply, Started, TokenLogprob, ToolCall
from gateway_service.errors import GatewayError
from gateway_service.protocols.openai_responses.tools import SEARCH, Origin
from gateway_service.protocols.wire import (
    EVENT_STREAM,
    HOLE,
    named_event,
    new_id,
    openai_logprob,
    splice_format,
)

_CALL_TEXT = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}
Item = dict[str, Any]


class ResponsesWriter:
    """A reply has one message item, so that its echo cannot be taken for two replies."""

    stream_type = EVENT_STREAM

    def __init__(self, turn_id: str, echo: Mapping[str, Any], origins: Mapping[str, Origin]) -> None:
        self._head = {"id": turn_id, "object": "response", "created_at": int(time.time()), **echo}
        self._origins = origins
        self._sequence = count()
        self._output: list[Item] = []
        self._open = ""
        self._format = b""
        self._thoughts: list[str] = []

    def whole(self, reply: Reply) -> bytes:
        said = reply.message
        if said.reasoning:
            self._output.append(reasoning_item(said.reasoning))
        if said.text or not said.tool_calls:
            self._output.append(message_item(said.text, reply.logprobs, _status(reply)))
        self._output += (call_item(call, self._origins) for call in said.tool_calls)
        return encode(self._finished(reply))

    def event(self, event: Event) -> bytes:
        if isinstance(event, Delta):
            return self._delta(event)
        if isinstance(event, Started):
            return self._event("created", response=self._response("in_progress", [])) + self.keep_alive()
        return self._end(event)

    def keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._response("in_progress", []))

    def failure(self, error: GatewayError, status: int) -> bytes:
        cause = {"code": "server_error" if status >= 500 else error.code, "message": str(error)}
        return self._event("failed", response=self._response("failed", [], error=cause))

    def _delta(self, delta: Delta) -> bytes:
        if delta.field == "reasoning":
            self._thoughts.append(delta.text)
            if self._open == "content":
                return b""  # Reasoning that interrupts the text follows it, as an item of its own.
        opening = b"" if delta.field == self._open else self._switch(delta.field)
        return opening + self._format % (encode(delta.text), b"%d" % next(self._sequence))

    def _end(self, reply: Reply) -> bytes:
        said, events = reply.message, []
        if self._open != "content" and not said.tool_calls:
            events.append(self._switch("content"))
        if self._open == "content":
            events.append(self._close(message_item(said.text, reply.logprobs, _status(reply))))
            if self._thoughts:
                events.append(self._switch("reasoning"))
                events.append(self._delta(Delta("reasoning", self._take_thoughts())))
        if self._open == "reasoning":
            events.append(self._close(reasoning_item(self._take_thoughts())))
        events += (self._call(call_item(call, self._origins)) for call in said.tool_calls)
        # A length cut ends with this event too, and says so in its status: `incomplete` makes Codex exit.
        return b"".join([*events, self._event("completed", response=self._finished(reply))])

    def _switch(self, field: str) -> bytes:
        closing = self._close(reasoning_item(self._take_thoughts())) if self._open else b""
        item = reasoning_item("") if field == "reasoning" else message_item("", status="in_progress")
        part = item["content"][0]
        added = self._add(item | {"content": []})
        name, where = f"response.{part['type']}.delta", self._where()
        self._open = field
        self._format = splice_format(
            named_event(name, **where, content_index=0, logprobs=[], delta=HOLE, sequence_number=HOLE), 2
        )
        return closing + added + self._event("content_part.added", **where, content_index=0, part=part)

    def _close(self, item: Item) -> bytes:
        self._open = ""
        part, where = item["content"][0], self._where() | {"content_index": 0}
        text = self._event(
            f"{part['type']}.done", **where, text=part["text"], logprobs=part.get("logprobs", [])
        )
        return text + self._event("content_part.done", **where, part=part) + self._done(item)

    def _call(self, item: Item) -> bytes:
        if item["type"] not in _CALL_TEXT:
            return self._add(item) + self._done(item)
        field, name = _CALL_TEXT[item["type"]]
        added = self._add(item | {field: "", "status": "in_progress"})
        delta = self._event(f"{name}.delta", **self._where(), delta=item[field])
        done = self._event(f"{name}.done", **self._where(), name=item["name"], **{field: item[field]})
        return added + delta + done + self._done(item)

    def _add(self, item: Item) -> bytes:
        self._output.append(item)
        return self._event("output_item.added", output_index=len(self._output) - 1, item=item)

    def _done(self, item: Item) -> bytes:
        self._output[-1] = item | {"id": self._output[-1]["id"]}
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _where(self) -> dict[str, Any]:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _take_thoughts(self) -> str:
        text, self._thoughts = "".join(self._thoughts), []
        return text

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event(f"response.{kind}", **fields, sequence_number=next(self._sequence))

    def _finished(self, reply: Reply) -> dict[str, Any]:
        cut = {"reason": "max_output_tokens"} if reply.finish_reason == "length" else None
        return self._response(_status(reply), self._output, incomplete_details=cut, usage=_usage(reply))

    def _response(self, status: str, output: list[Item], **more: object) -> dict[str, Any]:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._head, "status": status, "output": output, **unset, **more}


def _status(reply: Reply) -> str:
    return "incomplete" if reply.finish_reason == "length" else "completed"


def _usage(reply: Reply) -> dict[str, Any]:
    return {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": reply.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }


def reasoning_item(text: str) -> Item:
    part = {"type": "reasoning_text", "text": text}
    return {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": [part]}


def message_item(
    text: str, logprobs: Sequence[TokenLogprob] | None = None, status: str = "completed"
) -> Item:
    scores = list(map(openai_logprob, logprobs or ()))
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}
    return {"id": new_id("msg_"), "type": "message", "role": "assistant", "status": status, "content": [part]}


def call_item(call: ToolCall, origins: Mapping[str, Origin]) -> Item:
    """The call under the name and kind that the agent gave its tool."""
    origin = origins.get(call.name, Origin("function", call.name))
    item: Item = {"call_id": call.id, "status": "completed"}
    if origin.type == SEARCH:
        search = {"type": "tool_search_call", "execution": "client", "arguments": call.parsed_arguments()}
        return {"id": new_id("tsc_"), **search, **item}
    item |= {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
    if origin.type == "custom":
        return {"id": new_id("ctc_"), "type": "custom_tool_call", **item, "input": _custom_input(call)}
    return {"id": new_id("fc_"), "type": "function_call", **item, "arguments": call.arguments}


def _custom_input(call: ToolCall) -> str:
    """Arguments of another shape are the model's mistake, which the tool gets to see."""
    match call.parsed_arguments():
        case {"input": str(text)}:
            return text
    return call.arguments
