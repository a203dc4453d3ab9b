"""Each protocol by itself, for what a real model or a gateway's answers would not show."""

import json
import random
from itertools import pairwise

import anthropic.types
import google.genai.types
import openai.types.chat
import openai.types.responses
import pydantic
import pytest

from gateway_service.core.conversation import Delta, Message, Reply, Started, ToolCall
from gateway_service.errors import InvalidRequest
from gateway_service.protocols import anthropic_messages, gemini, openai_chat, openai_responses
from gateway_service.protocols.reader import Reader
from tests.protocols.clients import CLIENTS, SCHEMA, Chat, Gemini, Messages, Responses, every_client
from tools.support.gateway import assistant

PROTOCOLS = {Chat: openai_chat, Messages: anthropic_messages, Responses: openai_responses, Gemini: gemini}
SHAPES = {
    Chat: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    Messages: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    Responses: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    Gemini: (google.genai.types.GenerateContentResponse,) * 2,
}
GEMINI_URL = {"model": "policy", "alt": "sse"}
FUNCTION = {"name": "read", "arguments": '{"path":"\\u00fc",  "lines":1}'}
WRITTEN_REPLIES = {
    Chat: [assistant("Ok.") | {"reasoning": "Hm.", "tool_calls": [{"id": "c1", "function": FUNCTION}]}],
    Messages: [
        assistant(
            [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "text", "text": "Ok."},
                {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "ü", "lines": 1}},
            ]
        )
    ],
    Responses: [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        assistant([{"type": "output_text", "text": "Ok."}]),
        {"type": "function_call", "call_id": "c1", **FUNCTION},
    ],
    Gemini: [
        Gemini.message("model", [{"text": "Hm.", "thought": True}, {"text": "O"}]),
        Gemini.message("model", [{"text": "k.", "thoughtSignature": "AAAA"}]),
        Gemini.message(
            "model", [{"functionCall": {"id": "c1", "name": "read", "args": {"path": "ü", "lines": 1}}}]
        ),
    ],
}


def decode(client, body, seen=None):
    reader = Reader({} if seen is None else seen, replace_images=False, url_params=GEMINI_URL)
    return PROTOCOLS[client].request.decode(json.dumps(body).encode(), reader)


def with_history(client):
    agent = client(None, system="Be brief.", tools=True).tell("Go.")
    agent.history += WRITTEN_REPLIES[client]
    agent.answer(["c1"], ["text"])
    return agent.tell([client.text(text) for text in ("One.", "Two.")])


def thoughts_for(client):
    return {"generationConfig": Gemini.thoughts} if client is Gemini else {}


def events_of(stream):
    lines = stream.decode().split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def reply_of(reasoning, content, calls=()):
    message = Message("assistant", content, reasoning, calls)
    counts = {"prompt_tokens": 9, "cached_tokens": 4, "completion_tokens": 5}
    return Reply(message=message, finish_reason="tool_calls" if calls else "stop", **counts)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (lambda client: {}, {"tool_choice": "auto", "parallel_calls": True, "json_schema": None}),
        (lambda client: client.no_tool, {"tool_choice": "none"}),
        (lambda client: client.any_tool, {"tool_choice": "required", "forced_tool": None}),
        (lambda client: client.forced("read"), {"tool_choice": "required", "forced_tool": "read"}),
        (lambda client: getattr(client, "one_call", None), {"parallel_calls": False}),
        (lambda client: client.structured(SCHEMA), {"json_schema": SCHEMA}),
    ],
)
def test_a_history_that_the_agent_wrote_is_the_same_in_every_protocol(options, expected):
    bodies = {
        client: with_history(client).body(**options(client))
        for client in CLIENTS
        if options(client) is not None
    }
    first, *others = [decode(client, body)[0].conversation for client, body in bodies.items()]
    assert all(repr(other) == repr(first) for other in others)
    assert {name: getattr(first, name) for name in expected} == expected
    assert first.messages[2:] == [
        Message("assistant", "Ok.", "Hm.", (ToolCall("c1", "read", '{"path": "ü", "lines": 1}'),)),
        Message("tool", "text", tool_call_id="c1"),
        Message("user", "One.\nTwo."),
    ]


@every_client
def test_old_messages_and_tools_come_back_as_the_same_objects(client):
    agent, seen = with_history(client), {}
    before = decode(client, agent.body(), seen)[0].conversation
    after = decode(client, agent.tell("More.").body(), seen)[0].conversation
    assert list(map(id, after.messages[:-1])) == list(map(id, before.messages))
    assert after.tools is before.tools


@every_client
def test_any_value_in_any_place_is_read_or_refused(client):
    values = [None, True, -1, 1.5, "", "x", [], [None], [[]], [{}], {}, {"type": "x"}]
    body = json.loads(json.dumps(with_history(client).body(**client.forced("read"), **client.structured({}))))
    outcomes, containers = set(), [body]
    for container in containers:
        for key, kept in list(container.items() if isinstance(container, dict) else enumerate(container)):
            for container[key] in values:
                try:
                    outcomes.add(bool(decode(client, body)[0].conversation.messages))
                except InvalidRequest as error:
                    outcomes.add("named" if error.param else str(error))
            container[key] = kept
            containers += [kept] if isinstance(kept, dict | list) else []
    assert outcomes == {True, "named"}


@every_client
def test_answers_fit_the_official_clients_own_types(client):
    whole, event = map(pydantic.TypeAdapter, SHAPES[client])
    body = with_history(client).body(**thoughts_for(client))
    reply = reply_of("Hm.", "Ok.", (ToolCall("c2", "read", '{"path": "a"}'),))
    whole.validate_json(decode(client, body)[1].whole(reply))
    writer = decode(client, body)[1]
    stream = b"".join(map(writer.event, [Started(9), Delta("reasoning", "Hm."), Delta("content", "Ok.")]))
    events = events_of(stream + writer.keep_alive() + writer.event(reply))
    assert len([event.validate_python(one) for one in events]) > 3


@pytest.mark.parametrize("client", [Messages, Responses, Gemini])
def test_reasoning_and_text_in_any_order_are_echoed_as_one_reply(client):
    chance = random.Random(0)
    for _ in range(100):
        fields = chance.choices(["reasoning", "content"], k=chance.randrange(6))
        deltas = [Delta(field, f"{field} {index} 100%b ") for index, field in enumerate(fields)]
        texts = ["".join(d.text for d in deltas if d.field == field) for field in ("reasoning", "content")]
        reply = reply_of(*texts, (ToolCall("c2", "read", "{}"),) * chance.randrange(2))
        agent = client(None).tell("Go.")
        writer = decode(client, agent.body(**thoughts_for(client)))[1]
        stream = b"".join(
            writer.event(event) + (writer.keep_alive() if chance.random() < 0.3 else b"")
            for event in [Started(9), *deltas]
        )
        assemble = {Messages: blocks_of, Responses: items_of, Gemini: contents_of}[client]
        agent.history += assemble(events_of(stream + writer.event(reply)))
        assert decode(client, agent.tell("So?").body())[0].conversation.messages[1:-1] == [reply.message]


def contents_of(chunks):
    return [chunk["candidates"][0]["content"] for chunk in chunks]


def blocks_of(events):
    blocks, is_open = [], False
    for event in events:
        if event["type"] in ("content_block_start", "content_block_stop"):
            assert is_open == (event["type"] == "content_block_stop")
            is_open = not is_open
            blocks += [event["content_block"]] if is_open else []
        elif event["type"] == "content_block_delta":
            assert is_open and event["index"] == len(blocks) - 1
            for key in event["delta"].keys() & {"text", "thinking"}:
                blocks[-1][key] += event["delta"][key]
    assert not is_open
    return [assistant(blocks)]


def items_of(events):
    assert all(b["sequence_number"] == a["sequence_number"] + 1 for a, b in pairwise(events))
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert items == events[-1]["response"]["output"]
    for item in items:
        deltas = [event.get("delta", "") for event in events if event.get("item_id") == item["id"]]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])
    return items
