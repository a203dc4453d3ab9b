"""The items of a response's output."""

from collections.abc import Mapping, Sequence
from typing import Any

from gateway_service.conversation import ToolCall
from gateway_service.events import TokenLogprob
from gateway_service.protocols.openai_responses.tools import SEARCH, Origin
from gateway_service.protocols.wire import new_id, openai_logprob

Item = dict[str, Any]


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
