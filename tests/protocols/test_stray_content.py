"""Text that is planted anywhere in a request is shown to the model, or refused by name."""

import copy
import re

import msgspec
import pytest

from gateway_service.errors import InvalidRequest
from tests.protocols.clients import (
    PARAMETERS,
    READ,
    SCHEMA,
    Chat,
    Gemini,
    Messages,
    Responses,
    clients_with_messages,
    every_client,
)
from tests.protocols.test_manual import PAGE, listed
from tests.protocols.test_wire import decode
from tools.support.gateway import assistant, system, user

MARKER = "Planted here"
SHAPES = [MARKER, [{"type": "text", "text": MARKER}], {"content": MARKER}]
# Every name under which one of the protocols, another server or an agent carries content.
NAMES = """content text refusal thinking reasoning reasoning_content reasoning_details thinking_blocks summary
input output result arguments parts system instructions messages prompt documents tool_calls function_call
tool_call_id tool_use_id call_id tool_name tools function custom audio images image_url source data name
namespace description parameters input_schema input_examples schema json_schema format definition grammar
encrypted_content error anything_else args response functionResponse""".split()  # noqa: SIM905
FREE_FORM = {"parameters", "input_schema", "schema", "input", "arguments", "args", "response"}
FREE_FORM |= {"parametersJsonSchema", "responseJsonSchema"}


def text(kind="text"):
    return {"type": kind, "text": "Words."}


REFUSAL = {"type": "refusal", "refusal": "No."}
CALL = {"name": "read", "arguments": "{}"}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
BLOCKS = [text(), {"type": "tool_reference", "tool_name": "read"}]
FUNCTION = {"type": "function", "name": "find"}

# One of each kind of object that a request can hold, as parameters and as items of its history.
OPTIONS = {
    Chat: [
        {"tools": [Chat.tool]} | Chat.forced("read"),
        Chat.structured(SCHEMA),
        {"response_format": {"type": "json_object"}},
    ],
    Messages: [
        {"tools": [Messages.tool], "system": [text()]} | Messages.forced("read"),
        {"tools": [READ | {"type": "custom"}]} | Messages.one_call,
        Messages.structured(SCHEMA),
        {"output_format": {"type": "json_schema", "schema": SCHEMA}},
    ],
    Responses: [
        {"tools": [Responses.tool]} | Responses.forced("read"),
        {"tools": [{"type": "custom", "name": "patch", "format": GRAMMAR}]},
        {"tools": [{"type": "namespace", "name": "files", "tools": [FUNCTION]}]},
        {"tools": [{"type": "tool_search", "execution": "client", "parameters": PARAMETERS}]},
        Responses.structured(SCHEMA),
        {"text": {"format": {"type": "text"}}},
    ],
    Gemini: [
        {"tools": [Gemini.tool], "systemInstruction": {"parts": [{"text": "Words."}]}}
        | Gemini.forced("read"),
    ],
}
ITEMS = {
    Chat: [
        system([text()]),
        {"role": "developer", "content": "Words."},
        user([text()]),
        assistant([text(), REFUSAL]) | {"tool_calls": [{"id": "c1", "type": "function", "function": CALL}]},
        assistant("Words.") | {"reasoning_content": "Hm."},
        assistant("Words.") | {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        assistant("Words.") | {"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]},
        {"role": "tool", "tool_call_id": "c1", "content": [text()]},
    ],
    Messages: [
        system([text()]),
        user(BLOCKS),
        assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking"}, text()]),
        assistant([{"type": "tool_use", "id": "c1", "name": "read", "input": {}}]),
        user([{"type": "tool_result", "tool_use_id": "c1", "content": BLOCKS}]),
    ],
    Responses: [
        system([text("input_text")]),
        {"type": "message"} | assistant([text("output_text"), REFUSAL]),
        {"type": "reasoning", "content": [text("reasoning_text")], "summary": [text("summary_text")]},
        {"type": "function_call", "call_id": "c1", **CALL},
        {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "Words."},
        {"type": "tool_search_call", "call_id": "c1", "execution": "client", "arguments": {}},
        {"type": "function_call_output", "call_id": "c1", "output": [text("input_text")]},
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "Words."},
        {"type": "tool_search_output", "call_id": "c1", "tools": [FUNCTION]},
        {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]},
    ],
    Gemini: [
        Gemini.message("user", "Words."),
        Gemini.message("model", [{"text": "Hm.", "thought": True}, {"functionCall": {"name": "read"}}]),
        Gemini.message("user", [{"functionResponse": {"name": "read", "parts": [{"text": "Words."}]}}]),
    ],
}
# As the manual lists them: the kind of object or the field that it stands in, and the name.
PASSED_IN_PLACE = {
    Chat: {
        *(("json_schema", name) for name in ("name", "description")),
        *((kind, name) for kind in ("reasoning.text", "thinking") for name in ("format", "data")),
        ("function", "call_id"),
        ("tool", "tool_name"),
    },
    Messages: {
        *(("json_schema", name) for name in ("name", "description")),
        ("tool_result", "name"),
        ("redacted_thinking", "data"),
    },
    Responses: {
        *(("json_schema", name) for name in ("name", "description")),
        *(("reasoning", name) for name in ("format", "encrypted_content")),
        *((f"{kind}_call_output", n) for kind in ("function", "custom_tool") for n in ("name", "namespace")),
    },
    Gemini: set(),
}


def bodies(client):
    for options in OPTIONS[client]:
        yield {client.field: [client.message("user", "Hi.")]} | copy.deepcopy(options)
    for item in ITEMS[client]:
        yield {client.field: [copy.deepcopy(item), client.message("user", "Hi.")]}


def objects(value, path="", field=""):
    """Each object whose fields the protocol defines, with its path and its kind."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from objects(item, f"{path}[{index}]", field)
    elif isinstance(value, dict):
        yield value, path, value.get("type") or value.get("role", field)
        for name, item in list(value.items()):
            if not path or name not in FREE_FORM:
                yield from objects(item, f"{path}.{name}".removeprefix("."), name)


def planted(client, names, values):
    """What becomes of a request with each value under each name in each object: an error, or the turn."""
    for body in bodies(client):
        decode(client, body)
        for target, path, kind in objects(body):
            original = dict(target)
            for name in names:
                for value in values:
                    target[name] = value
                    try:
                        outcome, _ = decode(client, body)
                    except InvalidRequest as error:
                        outcome = error
                    target.clear()
                    target.update(original)
                    yield path, kind, name, outcome


@every_client
def test_text_in_any_place_is_shown_or_refused_by_name(client):
    ignored = {("", name) for name in (*listed("Ignored", client), "thinking")}
    lost, unnamed, passed = set(), set(), set()
    for path, kind, name, outcome in planted(client, NAMES, SHAPES):
        if isinstance(outcome, InvalidRequest):
            # A planted namespace makes the choice of a tool wrong, and is quoted.
            if name not in str(outcome) and MARKER not in str(outcome):
                unnamed.add((path, name, str(outcome)))
        elif "output_schema_dropped" in outcome.notes:
            assert name == "response"
        elif MARKER.encode() not in msgspec.json.encode(outcome.conversation):
            (passed if (kind, name) in PASSED_IN_PLACE[client] | ignored else lost).add((kind, name))
    assert (lost, unnamed) == (set(), set())
    assert passed >= PASSED_IN_PLACE[client]


@every_client
def test_what_holds_no_content_changes_nothing(client):
    section = PAGE.partition("## Passed over")[2].partition("only in their own places")[0]
    bookkeeping = set(re.findall(r"`(\w+)`", section.partition("|---|---|")[2])) - {"id", "type", "role"}
    assert len(bookkeeping) > 20
    extras = dict.fromkeys([*bookkeeping, "trace_id", "messageId"], MARKER)
    extras |= {"seen": True, "tokens": 7, "extra": {"cost": [0.5], "why": ""}, "result": None, "parts": []}
    for body in bodies(client):
        plain, _ = decode(client, body)
        for target, path, _ in list(objects(body)):
            # Each field of an entry in Gemini's `tools` is a kind of tool.
            if path and (client, path) != (Gemini, "tools[0]"):
                target.update(extras | target if client is Gemini else extras)
        laden, _ = decode(client, body)
        assert (laden.conversation, laden.notes) == (plain.conversation, plain.notes)


@every_client
@pytest.mark.parametrize("value", [42, 0, False, {"sum": 42}])
def test_a_number_under_a_name_for_content_is_refused(client, value):
    with pytest.raises(InvalidRequest, match=rf"`{client.field}\[0\].result`: this field has no meaning"):
        decode(client, {client.field: [client.message("user", "") | {"result": value}]})


@clients_with_messages
@pytest.mark.parametrize("name", ["output_schema", "outputSchema", "return", "response"])
def test_what_a_template_has_no_place_for_is_noted(client, name):
    tool = copy.deepcopy(client.tool)
    tool.get("function", tool)[name] = SCHEMA
    cited = text(client.text_type) | {"citations": [{"cited_text": "A source."}]}
    request, _ = decode(client, {client.field: [user([cited])], "tools": [tool]})
    assert set(request.notes) == {"citations_dropped", "output_schema_dropped"}
    with pytest.raises(InvalidRequest, match=name):
        decode(client, {client.field: [user("Hi.") | {name: MARKER}]})


def test_an_agent_may_keep_the_whole_response_beside_its_echo():
    echo = assistant("Ok.") | {"extra": {"response": {"choices": [{"message": assistant("Ok.")}]}}}
    request, _ = decode(Chat, {"messages": [echo, user("Hi.")]})
    assert request.conversation.messages[0].text == "Ok."


def test_reasoning_may_come_in_several_fields_that_agree():
    details = [{"type": "reasoning.text", "text": "One."}, {"type": "reasoning.text", "text": "Two."}]
    fields = {"reasoning_content": "One.\nTwo.\n", "reasoning": "One.\nTwo.", "reasoning_details": details}
    request, _ = decode(Chat, {"messages": [assistant("Ok.") | fields, user("Hi.")]})
    assert request.conversation.messages[0].reasoning == "One.\nTwo.\n"


def test_two_schemas_for_the_reply_must_agree():
    body = {"messages": [user("Hi.")]} | Messages.structured(SCHEMA)
    decode(Messages, body | {"output_format": {"type": "json_schema", "schema": SCHEMA}})
    with pytest.raises(InvalidRequest, match="`output_format`: it differs"):
        decode(Messages, body | {"output_format": {"type": "json_schema", "schema": PARAMETERS}})


@every_client
async def test_a_refusal_stores_nothing_and_the_corrected_request_goes_on(gateway, session, client):
    agent = client(session).tell("Hi.")
    gateway.say("Hello.")
    await agent.ask()
    agent.tell("Go on.").history[-1]["tool_call_id"] = "c1"
    response = await agent.post()
    assert (response.status, f"{client.field}[2].tool_call_id" in response.error["message"]) == (400, True)
    del agent.history[-1]["tool_call_id"]
    gateway.say("Done.")
    await agent.ask()
    assert [row.num_turns for row in await session.rows()] == [2]
