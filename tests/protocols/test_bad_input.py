"""Each gets a 400 that names the field, reaches no engine and leaves the session as it was."""

import json
from codecs import BOM_UTF8

import pytest

from tests.protocols.clients import Chat, Gemini, Messages, Responses, clients_with_messages, every_client
from tests.support.values import nested
from tools.support.gateway import assistant, user


@pytest.fixture
def refused(gateway, session):
    async def refused(client, body, *words):
        if isinstance(body, dict):
            body = client(session, tools=True).tell("Hi.").body(**body)
        response = await session.post(client.route, body)
        assert response.status == 400, response.body
        if client is Gemini:
            assert (response.error["code"], response.error["status"]) == (400, "INVALID_ARGUMENT")
        else:
            assert response.error["type"] == "invalid_request_error"
        assert response.json.get("type") == ("error" if client is Messages else None)
        assert len(response.error["message"]) < 1000
        for word in words:
            assert word in response.error["message"]
        assert not gateway.engine.log
        assert (await session.summary())["turns"] == 0
        return response.error

    return refused


@every_client
async def test_a_body_that_is_no_json_object(refused, client):
    for body in (b"", b"{", b"{'model': 1}", b"\xff\xfe{\0}\0", b'{"temperature": NaN}'):
        await refused(client, body, "not valid JSON")
    for body in (b"[]", b"null", b'"text"', b"7"):
        await refused(client, body, "Expected `object`")
    body = json.dumps(client(None).tell("?").body()).encode()
    await refused(client, body.replace(b"?", b"\xff"), "UTF-8")


@clients_with_messages
async def test_a_parameter_of_the_wrong_type_or_range(refused, client):
    wrong = [
        *[("temperature", "hot"), ("temperature", -1), ("top_p", 0), ("top_k", 1.5), ("top_k", 2**70)],
        *[("stream", "yes"), ("model", 7), ("model", "m" * 300), ("seed", 2**64), ("n", 2), ("n", 0)],
        *[(client.limit, 0), (client.limit, 2**40), ("tools", {}), ("tool_choice", "sometimes")],
        *[("chat_template_kwargs", []), ("logit_bias", {"x": 1}), ("logit_bias", {"1": 101})],
        *[("logit_bias", {"99999999": 1}), ("logit_bias", {"-1": 1}), ("best_of", 2)],
    ]
    for name, value in wrong:
        error = await refused(client, {name: value}, f"`{name}")
        assert client is Messages or error["param"].startswith(name)


@clients_with_messages
async def test_messages_that_are_missing_or_malformed(refused, client):
    field = client.field
    await refused(client, b"{}", f"`{field}`")
    for messages in ([], None, {}, [user("Hi.")] * 20_001):
        await refused(client, {field: messages}, f"`{field}`")
    wrong = [
        (7, ""),
        ({"role": "wizard", "content": "Hi."}, ".role"),
        ({"content": "Hi."}, ".role"),
        (user(7), ".content"),
        (user(["Hi."]), ".content[0]"),
        (user([{"type": client.text_type}]), ".content[0].text"),
        (user([{"type": "hologram" * 1000}]), ".content[0].type"),
    ]
    for message, path in wrong:
        await refused(client, {field: [user("Hi."), message]}, f"`{field}[1]{path}`")


@every_client
async def test_an_image(refused, client):
    body = {client.field: [client.message("user", [client.image])]}
    await refused(
        client, body, f"`{client.field}[0].{client.content_field}[0]` is an image", "--replace-images"
    )


@every_client
async def test_tools_that_cannot_work(refused, client):
    def renamed(old, new):
        return json.loads(json.dumps(client.tool).replace(old, new))

    await refused(client, {"tools": [renamed('"read"', '""')]}, "`tools[0]", "name`")
    unknown = {"crystal_ball": {}} if client is Gemini else {"type": "crystal_ball"}
    await refused(client, {"tools": [unknown]}, "`tools[0].", "crystal_ball")
    await refused(client, {"tools": [client.tool, renamed("Read a", "Eat a")]}, "two different tools")
    await refused(client, {"tools": [renamed("read", f"t{n}") for n in range(1025)]}, "more than 1024")
    choice = "`toolConfig.functionCallingConfig`" if client is Gemini else "`tool_choice`"
    await refused(client, client.forced("write"), choice, "'write'")
    await refused(client, {"tools": [], **client.any_tool}, choice)


@every_client
async def test_deep_nesting(refused, client):
    deep_tool = json.loads(json.dumps(client.tool).replace('{"type": "string"}', json.dumps(nested(70))))
    await refused(client, {"tools": [deep_tool]}, f"`{client.schema_path}`", "nested")
    await refused(client, {"chat_template_kwargs": nested(70)}, "`chat_template_kwargs`", "nested")
    await refused(client, client.structured(nested(70)), "chema`", "nested")
    for name in (client.field, "tools", "metadata"):
        abyss = b'{"%b": [{"a": %b}]}' % (name.encode(), b"[" * 100_000 + b"]" * 100_000)
        await refused(client, abyss, f"`{name}[0]", "nested")


@pytest.mark.parametrize(
    ("client", "message"),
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
        (Gemini, Gemini.message("model", [{"functionCall": {"name": "read", "args": nested(70)}}])),
        (Gemini, Gemini.message("user", [{"functionResponse": {"name": "read", "response": nested(70)}}])),
    ],
)
async def test_deep_arguments(refused, client, message):
    body = {client.field: [client.message("user", "Hi."), message, client.message("user", "So?")]}
    await refused(client, body, f"`{client.field}[1]", "nested")


async def test_arguments_with_too_many_values(refused):
    call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": json.dumps([0] * 600_000)}
    await refused(Responses, {"input": [user("Hi."), call]}, "`input[1].arguments`", "values")


@pytest.mark.parametrize(
    ("client", "body", "path"),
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
async def test_what_cannot_be_honoured_is_refused_by_name(refused, client, body, path):
    await refused(client, body, f"`{path}`")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", ["hot", "NaN", -1]),
        ("topP", [0]),
        ("top_k", [1.5, 2**70, True]),
        ("seed", [2**64]),
        ("maxOutputTokens", [0, 2**40]),
        ("candidateCount", [0, 2]),
        ("stopSequences", ["a", [""], ["a"] * 33]),
        ("logprobs", [2, 21]),
        ("responseMimeType", ["text/x.enum"]),
        ("responseModalities", [["TEXT", "IMAGE"]]),
        ("responseSchema", [[], nested(70), {"any_of": [], "anyOf": []}, {"ref": "#", "$ref": "#"}]),
        ("responseSchema", [{"items": {"type": kind}} for kind in (8, -1, True, 1.0, [1], {})]),
        ("chat_template_kwargs", [{"enable_thinking": False}]),
        ("speechConfig", [{}]),
        ("thinkingConfig", [True, {"includeThoughts": "yes"}, {"includeThought": True}]),
        ("bestOf", [2]),
    ],
)
async def test_a_generation_config_that_cannot_be_honoured(refused, name, values):
    for value in values:
        await refused(Gemini, {"generationConfig": {name: value}}, f"`generationConfig.{name}")


async def test_gemini_parameters_that_are_unknown_or_at_odds(refused):
    second_tool = {"functionDeclarations": [{"name": "write"}, {"name": "list"}]}
    both_schemas = {"name": "read", "parameters": {}, "parametersJsonSchema": {}}
    wrong = [
        ({"messages": []}, "messages"),
        ({"systemInstruction": 7}, "systemInstruction"),
        ({"systemInstruction": "One.", "system_instruction": "Two."}, "system_instruction"),
        ({"top_p": 0.5, "generationConfig": {"topP": 0.25}}, "top_p"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias"),
        ({"tools": [{"computerUse": {}}]}, "tools[0].computerUse"),
        ({"tools": [Gemini.tool | {"newSearch": {}}]}, "tools[0].newSearch"),
        ({"tools": [{}] * 1025}, "tools"),
        ({"cachedContent": 0}, "cachedContent"),
        ({"toolConfig": {"functionCallingConfig": {"mode": 5}}}, "toolConfig.functionCallingConfig.mode"),
        (
            {"tools": [{"functionDeclarations": [both_schemas]}]},
            "tools[0].functionDeclarations[0].parameters",
        ),
        (
            {"toolConfig": {"functionCallingConfig": {"mode": "OFTEN"}}},
            "toolConfig.functionCallingConfig.mode",
        ),
        (
            {"tools": [Gemini.tool, second_tool], **Gemini.forced("read", "write")},
            "toolConfig.functionCallingConfig.allowedFunctionNames",
        ),
    ]
    for body, path in wrong:
        await refused(Gemini, body, f"`{path}`")
    await refused(Gemini, {"safetySettings": [0] * 600_000}, "more than 500000 values")
    await refused(Gemini, {"generationConfig": {"responseMimeType": "text/x.enum"}}, "application/json")


async def test_gemini_contents_that_are_missing_or_malformed(refused):
    said, call = Gemini.message("user", "Hi."), {"functionCall": {"name": "read"}}
    await refused(Gemini, b"{}", "`contents`")
    for contents in ([], None, "Hi.", [said] * 20_001):
        await refused(Gemini, {"contents": contents}, "`contents`")
    wrong = [
        (7, ""),
        (user("Hi."), ".content"),
        (said | {"role": "function"}, ".parts[0].text"),
        (said | {"role": "tool"}, ".parts[0].text"),
        ({"parts": "Hi."}, ".parts"),
        ({"parts": ["Hi."]}, ".parts[0]"),
        ({"parts": [{"text": 7}]}, ".parts[0].text"),
        ({"parts": [call]}, ".parts[0].functionCall"),
        ({"parts": [{"functionResponse": {"response": {}}}]}, ".parts[0].functionResponse.name"),
        ({"parts": [{"executableCode": {"code": "1"}}]}, ".parts[0].executableCode"),
        (
            {"parts": [{"inlineData": {"mimeType": "application/pdf", "data": "AAAA"}}]},
            ".parts[0].inlineData",
        ),
        ({"parts": [{"file_data": {"file_uri": "files/1"}}]}, ".parts[0].file_data"),
        (Gemini.message("model", [{"functionCall": {}}]), ".parts[0].functionCall.name"),
        (Gemini.message("model", [{"functionResponse": {"name": "read"}}]), ".parts[0].functionResponse"),
        (Gemini.message("model", [call]), ""),
    ]
    for content, path in wrong:
        await refused(Gemini, {"contents": [said, content]}, f"`contents[1]{path}`")
    await refused(Gemini, {"contents": [said | {"role": "assistant"}]}, "or `model` for a reply")


@every_client
async def test_a_corrected_request_continues_the_row_after_half_a_surrogate_pair(gateway, session, client):
    agent = client(session).tell("Hi.")
    gateway.say("Hello.")
    await agent.ask()
    response = await agent.tell("cut \ud83d").post()
    assert response.status == 400
    assert "surrogate" in response.error["message"]
    assert (
        f"`{client.field}[2].{'parts[0].text' if client is Gemini else 'content'}`"
        in response.error["message"]
    )
    agent.history.pop()
    gateway.say("Better.")
    await agent.tell("whole 😀").ask()
    [row] = await session.rows()
    assert row.num_turns == 2


@every_client
async def test_a_body_saved_by_an_editor_is_read_like_a_clean_one(gateway, session, client):
    agent = client(session, tools=True).tell("Hi.")
    body = agent.body(**agent.streamed)
    saved = BOM_UTF8 + json.dumps(body, indent=2).replace("\n", "\r\n").encode() + b"\r\n\r\n"
    for sent in (body, saved):
        gateway.say("Hello.")
        response = await session.post(agent.stream_route, sent)
        assert all(line.startswith((b"data: ", b"event: ")) for line in response.body.splitlines() if line)
    assert gateway.engine.log[0].prompt == gateway.engine.log[1].prompt
