"""Each gets a 400 that names the field, reaches no engine and leaves the session as it was."""

import json
from codecs import BOM_UTF8

import pytest

from tests.protocols.dialects import Chat, Messages, Responses, every_dialect
from tests.support.values import nested
from tools.support.gateway import assistant, user


@pytest.fixture
def refused(gateway, session):
    async def refused(dialect, body, *words):
        if isinstance(body, dict):
            body = dialect(session, tools=True).tell("Hi.").body(**body)
        response = await session.post(dialect.route, body)
        assert response.status == 400, response.body
        assert response.error["type"] == "invalid_request_error"
        assert response.json.get("type") == ("error" if dialect is Messages else None)
        assert len(response.error["message"]) < 1000
        for word in words:
            assert word in response.error["message"]
        assert not gateway.engine.log
        assert (await session.summary())["turns"] == 0
        return response.error

    return refused


@every_dialect
async def test_a_body_that_is_no_json_object(refused, dialect):
    for body in (b"", b"{", b"{'model': 1}", b"\xff\xfe{\0}\0", b'{"temperature": NaN}'):
        await refused(dialect, body, "not valid JSON")
    for body in (b"[]", b"null", b'"text"', b"7"):
        await refused(dialect, body, "Expected `object`")
    await refused(dialect, b'{"%b": [{"role": "user", "content": "\xff"}]}' % dialect.field.encode(), "UTF-8")


@every_dialect
async def test_a_parameter_of_the_wrong_type_or_range(refused, dialect):
    wrong = [
        *[("temperature", "hot"), ("temperature", -1), ("top_p", 0), ("top_k", 1.5), ("top_k", 2**70)],
        *[("stream", "yes"), ("model", 7), ("model", "m" * 300), ("seed", 2**64), ("n", 2), ("n", 0)],
        *[(dialect.limit, 0), (dialect.limit, 2**40), ("tools", {}), ("tool_choice", "sometimes")],
        *[("chat_template_kwargs", []), ("logit_bias", {"x": 1}), ("logit_bias", {"1": 101})],
        *[("logit_bias", {"99999999": 1}), ("logit_bias", {"-1": 1}), ("best_of", 2)],
    ]
    for name, value in wrong:
        error = await refused(dialect, {name: value}, f"`{name}")
        assert dialect is Messages or error["param"].startswith(name)


@every_dialect
async def test_messages_that_are_missing_or_malformed(refused, dialect):
    field = dialect.field
    await refused(dialect, b"{}", f"`{field}`")
    for messages in ([], None, {}, [user("Hi.")] * 20_001):
        await refused(dialect, {field: messages}, f"`{field}`")
    wrong = [
        (7, ""),
        ({"role": "wizard", "content": "Hi."}, ".role"),
        ({"content": "Hi."}, ".role"),
        (user(7), ".content"),
        (user(["Hi."]), ".content[0]"),
        (user([{"type": dialect.text_type}]), ".content[0].text"),
        (user([{"type": "hologram" * 1000}]), ".content[0].type"),
    ]
    for message, path in wrong:
        await refused(dialect, {field: [user("Hi."), message]}, f"`{field}[1]{path}`")


@every_dialect
async def test_an_image(refused, dialect):
    body = {dialect.field: [user([dialect.image])]}
    await refused(dialect, body, f"`{dialect.field}[0].content[0]` is an image", "--replace-images")


@every_dialect
async def test_tools_that_cannot_work(refused, dialect):
    def renamed(old, new):
        return json.loads(json.dumps(dialect.tool).replace(old, new))

    await refused(dialect, {"tools": [renamed('"read"', '""')]}, "`tools[0]", "name`")
    await refused(dialect, {"tools": [{"type": "crystal_ball"}]}, "`tools[0].type`", "crystal_ball")
    await refused(dialect, {"tools": [dialect.tool, renamed("Read a", "Eat a")]}, "two different tools")
    await refused(dialect, {"tools": [renamed("read", f"t{n}") for n in range(1025)]}, "more than 1024")
    await refused(dialect, dialect.forced("write"), "`tool_choice`", "'write'")
    await refused(dialect, {"tools": [], **dialect.any_tool}, "`tool_choice`")


@every_dialect
async def test_deep_nesting(refused, dialect):
    deep_tool = json.loads(json.dumps(dialect.tool).replace('{"type": "string"}', json.dumps(nested(70))))
    await refused(dialect, {"tools": [deep_tool]}, f"`{dialect.schema_path}`", "nested")
    await refused(dialect, {"chat_template_kwargs": nested(70)}, "`chat_template_kwargs`", "nested")
    await refused(dialect, dialect.structured(nested(70)), "schema`", "nested")
    for name in (dialect.field, "tools", "metadata"):
        abyss = b'{"%b": [{"a": %b}]}' % (name.encode(), b"[" * 100_000 + b"]" * 100_000)
        await refused(dialect, abyss, f"`{name}[0]", "nested")


@pytest.mark.parametrize(
    ("dialect", "message"),
    [
        (
            Chat,
            assistant("")
            | {
                "tool_calls": [{"id": "c", "function": {"name": "read", "arguments": json.dumps(nested(70))}}]
            },
        ),
        (Messages, assistant([{"type": "tool_use", "id": "c", "name": "read", "input": nested(70)}])),
        (
            Responses,
            {"type": "function_call", "call_id": "c", "name": "read", "arguments": json.dumps(nested(70))},
        ),
    ],
)
async def test_deep_arguments(refused, dialect, message):
    body = {dialect.field: [user("Hi."), message, user("So?")]}
    await refused(dialect, body, f"`{dialect.field}[1]", "nested")


async def test_arguments_with_too_many_values(refused):
    call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": json.dumps([0] * 600_000)}
    await refused(Responses, {"input": [user("Hi."), call]}, "`input[1].arguments`", "values")


@pytest.mark.parametrize(
    ("dialect", "body", "path"),
    [
        (Chat, {"functions": [{"name": "read"}]}, "functions"),
        (Chat, {"modalities": ["audio"]}, "modalities[0]"),
        (Chat, {"web_search_options": {}}, "web_search_options"),
        (Chat, {"top_logprobs": 2}, "top_logprobs"),
        (Chat, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (Chat, {"stop": ["a"] * 33}, "stop"),
        (Chat, {"stop": [""]}, "stop[0]"),
        (Chat, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (Chat, {"add_generation_prompt": False}, "add_generation_prompt"),
        (Chat, {"continue_final_message": True}, "messages[0]"),
        (Chat, {"messages": [{"role": "tool", "content": "x"}]}, "messages[0].tool_call_id"),
        (Chat, {"messages": [assistant("") | {"function_call": {"name": "f"}}]}, "messages[0].function_call"),
        (Messages, {"system": 7}, "system"),
        (Messages, {"stop_sequences": [""]}, "stop_sequences[0]"),
        (Messages, {"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        (Messages, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        (Messages, {"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (Messages, {"messages": [assistant("Once")]}, "messages[0]"),
        (Messages, {"messages": [user([{"type": "document"}])]}, "messages[0].content[0].type"),
        (Messages, {"messages": [user([{"type": "tool_result"}])]}, "messages[0].content[0].tool_use_id"),
        (Messages, {"messages": [assistant([{"type": "tool_use"}])]}, "messages[0].content[0].input"),
        (Responses, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (Responses, {"conversation": "conv_1"}, "conversation"),
        (Responses, {"background": True}, "background"),
        (Responses, {"instructions": 7}, "instructions"),
        (Responses, {"input": [{"id": "msg_1"}]}, "input[0].type"),
        (Responses, {"input": [{"type": "web_search_call", "action": {}}]}, "input[0].type"),
        (Responses, {"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        (Responses, {"input": [{"type": "reasoning", "summary": []}]}, "input"),
        (Responses, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(refused, dialect, body, path):
    await refused(dialect, body, f"`{path}`")


@every_dialect
async def test_a_corrected_request_continues_the_row_after_half_a_surrogate_pair(gateway, session, dialect):
    agent = dialect(session).tell("Hi.")
    gateway.say("Hello.")
    await agent.ask()
    response = await agent.tell("cut \ud83d").post()
    assert response.status == 400
    assert "surrogate" in response.error["message"]
    assert f"`{dialect.field}[2].content`" in response.error["message"]
    agent.history.pop()
    gateway.say("Better.")
    await agent.tell("whole 😀").ask()
    [row] = await session.rows()
    assert row.num_turns == 2


@every_dialect
async def test_a_body_saved_by_an_editor_is_read_like_a_clean_one(gateway, session, dialect):
    body = dialect(session, tools=True).tell("Hi.").body(stream=True)
    saved = BOM_UTF8 + json.dumps(body, indent=2).replace("\n", "\r\n").encode() + b"\r\n\r\n"
    for sent in (body, saved):
        gateway.say("Hello.")
        response = await session.post(dialect.route, sent)
        assert all(line.startswith((b"data: ", b"event: ")) for line in response.body.splitlines() if line)
    assert gateway.engine.log[0].prompt == gateway.engine.log[1].prompt
