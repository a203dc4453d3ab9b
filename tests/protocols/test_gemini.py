"""What is particular to the Gemini API."""

import asyncio
import json

import pytest
from google.genai import errors, types
from pydantic import BaseModel

from gateway_service.core.conversation import Delta, Message
from tests.protocols.clients import Gemini, call_text, thinking, whole_and_streamed
from tests.protocols.test_every_protocol import last_prompt
from tests.protocols.test_wire import contents_of, decode, events_of, reply_of
from tools.support.gateway import gemini_client, trained_ids

HI = {"contents": [Gemini.message("user", "Hi.")]}


def conversation(**body):
    return decode(Gemini, HI | body)[0].conversation


def called(name, **more):
    return {"functionCall": {"name": name, **more}}


def result(name, response, **more):
    return {"functionResponse": {"name": name, "response": response, **more}}


@whole_and_streamed
@pytest.mark.parametrize("include_thoughts", [None, True])
async def test_a_chat_that_calls_python_functions_is_one_row(gateway, session, stream, include_thoughts):
    def read(path: str, lines: int = 1):
        """Read a file."""
        return f'"{path}"\nends'

    calls = f"{call_text('read', path='a')}\n{call_text('read', path='b', lines=2)}"
    sampled = gateway.say(f"{thinking('Two files.')}I will look at both.\n{calls}", delay=0.001)
    sampled += gateway.say(thinking("Alike.") + "They end alike.") + gateway.say("Bye.")
    config = {"tools": [read], "thinking_config": {"include_thoughts": include_thoughts}}
    chat = session.gemini.chats.create(model="policy", config=config)
    for text in ("Compare them.", "Thanks."):
        if stream:
            [chunk async for chunk in await chat.send_message_stream(text)]
        else:
            await chat.send_message(text)

    history = chat.get_history()
    assert (len(history) > 6) == stream
    thoughts = "".join(part.text for content in history for part in content.parts if part.thought)
    assert thoughts == ("Two files.Alike." if include_thoughts else "")
    assert '<tool_response>\n"a"\nends\n</tool_response>\n<tool_response>\n"b"' in last_prompt(gateway)
    [row] = await session.rows()
    assert (trained_ids(row), [turn.notes for turn in row.turns]) == (sampled, [()] * 3)


@pytest.mark.parametrize("echoes_ids", [True, False])
async def test_results_without_ids_find_their_calls_and_the_row_goes_on(gateway, session, echoes_ids):
    agent = Gemini(session).tell("Go.")
    agent.options["tools"] = [Gemini.tool, {"function_declarations": [{"name": "list"}]}]
    sampled = gateway.say(
        f"{call_text('read', path='a')}\n{call_text('list')}\n{call_text('read', path='b')}"
    )
    sampled += gateway.say("Done.") + gateway.say("Bye.")
    await agent.ask()
    for part in [] if echoes_ids else agent.history[-1]["parts"]:
        del part["functionCall"]["id"]
    for name, text in [("list", "Second"), ("read", "First"), ("read", "Third")]:
        agent.history.append(Gemini.message("tool", [result(name, {"result": text})]))
    await agent.ask()
    await agent.tell("Thanks.").ask()
    assert sorted(["Third", "Second", "First"], key=last_prompt(gateway).index) == [
        "First",
        "Second",
        "Third",
    ]
    [row] = await session.rows()
    assert trained_ids(row) == sampled


@pytest.mark.parametrize(
    ("call_ids", "result_ids", "answered"),
    [
        (["a", "b"], ["b", "a"], ["b", "a"]),
        (["a", "b"], [None, "a"], ["b", "a"]),
        (["a", "b"], ["earlier", None], ["b", "a"]),
        (["a"], ["earlier", None], ["earlier", "a"]),
        (["call_1", None], [None, None], ["call_1", "call_1_"]),
        (["a", "a"], [None, None], ["a", "a"]),
        ([None, None], ["x", "y"], ["call_0", "call_1"]),
        ([None], [None, None], ["call_0", "read"]),
    ],
)
def test_which_call_a_result_answers(call_ids, result_ids, answered):
    calls = Gemini.message("model", [called("read", id=one) for one in call_ids])
    results = Gemini.message("user", [result("read", {}, id=one) for one in result_ids])
    assert [one.tool_call_id for one in conversation(contents=[calls, results]).messages[1:]] == answered


@pytest.mark.parametrize(("call_ids", "result_ids"), [("aa", "aa"), ("ab", "xy"), ("ab", "ab")])
async def test_a_result_answers_the_tool_that_it_names(gateway, session, call_ids, result_ids):
    calls = [called(name, id=one) for name, one in zip("fg", call_ids, strict=True)]
    results = [
        result(name, {"output": f"Of {name}"}, id=one) for name, one in zip("gf", result_ids, strict=True)
    ]
    agent = Gemini(session).tell("Go.")
    agent.history += [Gemini.message("model", calls), Gemini.message("user", results)]
    gateway.say("Done.")
    await agent.ask()
    assert last_prompt(gateway).index("Of f") < last_prompt(gateway).index("Of g")


@pytest.mark.parametrize(
    ("said", "echoed", "turns"),
    [(2, 2.0, [2]), ([{"n": 2.0}], [{"n": 2}], [2]), (2.5, 2, [1, 1]), (1.0, True, [1, 1])],
)
async def test_an_echo_without_ids_may_respell_whole_numbers(gateway, session, said, echoed, turns):
    agent = Gemini(session, tools=True).tell("Go.")
    gateway.say(call_text("read", size=said)), gateway.say("Done.")
    await agent.ask()
    agent.history[-1] = Gemini.message("model", [called("read", args={"size": echoed})])
    await agent.tell([result("read", {})]).ask()
    assert [row.num_turns for row in await session.rows()] == turns


@pytest.mark.parametrize(
    ("response", "shown"),
    [
        ({"output": 'a "b"\nc'}, 'a "b"\nc'),
        ({"result": ""}, ""),
        ({"error": "Nö."}, '{"error": "Nö."}'),
        ({"output": "a", "exit_code": 1}, '{"output": "a", "exit_code": 1}'),
        ({"result": [2**70, None]}, f'{{"result": [{2**70}, null]}}'),
        ({}, "{}"),
    ],
)
def test_the_model_sees_all_of_a_result(response, shown):
    parts = [result("read", response), {"text": "Go on."}]
    contents = [Gemini.message("model", [called("read", id="c1")]), Gemini.message("user", parts)]
    expected = [Message("tool", shown, tool_call_id="c1"), Message("user", "Go on.")]
    assert conversation(contents=contents).messages[1:] == expected


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ({"type": "STRING", "nullable": True}, {"type": ["string", "null"]}),
        ({"type": "STRING", "enum": ["A"], "nullable": False}, {"type": "string", "enum": ["A"]}),
        (
            {"type": "INTEGER", "enum": ["1"], "nullable": True},
            {"type": ["integer", "null"], "enum": [1, None]},
        ),
        ({"min_items": "1", "items": {"type": "NUMBER"}}, {"minItems": 1, "items": {"type": "number"}}),
        ({"type": "TYPE_UNSPECIFIED", "any_of": [{"type": "NULL"}]}, {"anyOf": [{"type": "null"}]}),
        (
            {"ref": "#/defs/A", "defs": {"A": {"type": "BOOLEAN"}}},
            {"$ref": "#/$defs/A", "$defs": {"A": {"type": "boolean"}}},
        ),
        (
            {"properties": {"type": {"type": "ARRAY"}, "any_of": {}}, "propertyOrdering": ["any_of"]},
            {"properties": {"any_of": {}, "type": {"type": "array"}}},
        ),
        ({"ref": "#/defs/A", "nullable": True}, {"anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}]}),
        (
            {"oneOf": [{"type": "STRING"}], "nullable": True},
            {"anyOf": [{"oneOf": [{"type": "string"}]}, {"type": "null"}]},
        ),
        (
            {"allOf": [{}], "anyOf": [{}], "nullable": True},
            {"anyOf": [{"allOf": [{}], "anyOf": [{}]}, {"type": "null"}]},
        ),
        ({"type": ["STRING", "NUMBER"], "nullable": True}, {"type": ["string", "number", "null"]}),
        ({"type": 6, "properties": {"a": {"type": 0}}}, {"type": "object", "properties": {"a": {}}}),
        (
            {"anyOf": [{"type": number} for number in (1, 2, 3, 4, 5, 7)]},
            {
                "anyOf": [
                    {"type": name} for name in ("string", "number", "integer", "boolean", "array", "null")
                ]
            },
        ),
        ({"default": {"type": "KEPT", "nullable": True}},) * 2,
    ],
)
def test_geminis_dialect_becomes_json_schema(sent, shown):
    tools = [{"functionDeclarations": [{"name": "read", "parameters": sent}]}]
    asked = conversation(tools=tools, generationConfig={"responseSchema": sent})
    assert repr(asked.tools.by_name["read"]["parameters"]) == repr(asked.json_schema) == repr(shown)


def test_json_schema_stays_as_it_is_but_for_types_in_upper_case_and_the_order_of_properties():
    def schema(spell, order):
        one = {"type": [spell("integer"), spell("null")], "nullable": True, "enum": ["1"]}
        inner = {"definitions": {"c": {"not": {"type": spell("string")}}}}
        return {"type": spell("object"), "properties": dict.fromkeys(order, one), **inner}

    sent = schema(str.upper, "ab") | {"propertyOrdering": ["b", "a"]}
    asked = conversation(generationConfig={"responseJsonSchema": sent})
    assert repr(asked.json_schema) == repr(schema(str.lower, "ba"))


@pytest.mark.parametrize(("number", "mode"), list(enumerate(["auto", "auto", "required", "none", "auto"])))
def test_a_mode_may_be_its_number(number, mode):
    config = {"functionCallingConfig": {"mode": number}}
    assert conversation(tools=[Gemini.tool], toolConfig=config).tool_choice == mode


async def test_the_clients_own_config_reaches_the_engine(gateway, session):
    class Answer(BaseModel):
        why: str
        answer: int

    ids = gateway.say('{"why": "Sum.", "answer": 4}')
    config = types.GenerateContentConfig(
        system_instruction="Be brief.",
        temperature=0.5,
        top_k=7,
        presence_penalty=1,
        candidate_count=1,
        seed=3,
        response_mime_type="application/json",
        response_schema=Answer,
        response_logprobs=True,
        logprobs=2,
        response_modalities=["TEXT"],
        thinking_config={"thinking_budget": 0},
        safety_settings=[{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "OFF"}],
    )
    reply = await session.gemini.models.generate_content(model="policy", contents="2 + 2?", config=config)
    assert reply.parsed == Answer(why="Sum.", answer=4)
    sampling = gateway.engine.log[0].sampling
    assert sampling.items() >= {"temperature": 0.5, "top_k": 7, "presence_penalty": 1}.items()
    properties = json.loads(sampling["json_schema"])["properties"]
    assert [(name, one["type"]) for name, one in properties.items()] == [
        ("why", "string"),
        ("answer", "integer"),
    ]
    [row], logprobs = await session.rows(), reply.candidates[0].logprobs_result
    assert "seed_ignored" in row.turns[0].notes
    assert [one.log_probability for one in logprobs.chosen_candidates] == row.response_logprobs
    assert [len(one.candidates) for one in logprobs.top_candidates] == [2] * len(ids)


async def test_a_stop_sequence_and_a_prefill(gateway, session):
    agent = Gemini(session).tell("Count.")
    agent.history.append(Gemini.message("model", "One,"))
    gateway.say(" two, three, four")
    assert (await agent.ask(stop_sequences=[", three"])).text == " two"
    assert last_prompt(gateway).endswith("One,")
    gateway.say("Fine.")
    await agent.tell("Enough.").ask()
    assert [row.num_turns for row in await session.rows()] == [2]


def test_what_the_model_is_not_shown_or_held_to_is_noted():
    declared = {"name": "read", "behavior": "BLOCKING", "responseJsonSchema": {"type": "string"}}
    tools = [{"googleSearch": {}, "functionDeclarations": [declared]}, {"code_execution": {}}, {}]
    config = {"functionCallingConfig": {"mode": "VALIDATED", "allowedFunctionNames": ["read"]}}
    request, _ = decode(Gemini, HI | {"tools": tools, "toolConfig": config})
    assert (list(request.conversation.tools.by_name), request.conversation.tool_choice) == (["read"], "auto")
    assert request.notes == ("hosted_tool_left_out", "output_schema_dropped", "strict_not_enforced")


def test_a_request_as_typed_for_curl():
    typed = conversation(
        system_instruction={"parts": {"text": "Be brief."}},
        contents={"parts": {"text": "Hi."}},
        tools={"function_declarations": {"name": "read"}},
        tool_config={"function_calling_config": {"mode": "any"}},
        generation_config={"response_mime_type": "application/json"},
    )
    assert typed.messages == [Message("system", "Be brief."), Message("user", "Hi.")]
    assert (list(typed.tools.by_name), typed.tool_choice) == (["read"], "required")
    assert typed.json_schema == {"type": "object"}


async def test_the_count_is_the_length_of_the_prompt(gateway, session):
    agent = Gemini(session, system="Be brief.", tools=True).tell("Go.")
    gateway.say(thinking("Hm.") + call_text("read", path="a")), gateway.say("Done."), gateway.say("Hello.")
    call_ids = (await agent.ask()).call_ids
    unanswered = await session.post("models/policy:countTokens", agent.body())
    agent.answer(call_ids, ["text"])
    whole = await session.post("models/policy:countTokens", {"generateContentRequest": agent.body()})
    plain = await session.gemini.models.count_tokens(model="policy", contents="Hi.")
    await agent.ask()
    await Gemini(session).tell("Hi.").ask()
    first, second, third = (len(exchange.prompt) for exchange in gateway.engine.log)
    assert first < unanswered.json["totalTokens"] < second
    assert (whole.json["totalTokens"], plain.total_tokens) == (second, third)
    both = await session.post("models/policy:countTokens", HI | {"generateContentRequest": HI})
    assert (both.status, "`contents`" in both.error["message"]) == (400, True)


async def test_the_name_in_the_path_picks_the_agent_and_the_response_id_names_the_turn(gateway):
    names = {"models/solver": "solver", "Qwen/Qwen3-8B:free": "Qwen/Qwen3-8B:free", "judge": "judge"}
    session = await gateway.session(agents={name: {} for name in names.values()})
    for model, name in names.items():
        gateway.say("Hello.")
        reply = await session.gemini.models.generate_content(model=model, contents="Hi.")
        rows = await gateway.request("GET", f"{session.path}/rows?final_turn={reply.response_id}")
        assert reply.model_version == rows.json["trajectories"][0]["agent"] == name
    assert "`model`" in (await session.post(f"models/{'m' * 300}:generateContent", HI)).error["message"]


async def test_keys_versions_and_errors_on_every_route(start_gateway):
    async def post(path, method="POST", **headers):
        response = await gateway.request(method, path, HI, key="", headers=headers)
        if response.status == 200:
            return response.json["candidates"][0]["content"]["parts"]
        assert response.error["code"] == response.status
        return response.error["status"]

    async with start_gateway(admin_key="admin") as gateway:
        session, hello = await gateway.session(), [{"text": "Hello."}]
        key, header = session.api_key, {"x-goog-api-key": session.api_key}
        gateway.engine.script = lambda _: gateway.encode("Hello.<|im_end|>")
        for root in ("/v1", "/v1alpha", f"{session.path}/v1beta"):
            route = f"{root}/models/policy:generateContent"
            assert await post(route, **header) == await post(f"{route}?key={key}") == hello
            assert await post(route) == await post(f"{route}?key={key}x") == "UNAUTHENTICATED"
            assert await post(f"{route}?key={key}", "GET") == "UNIMPLEMENTED"
            assert await post(f"{root}/models/policy:embedContent", **header) == "NOT_FOUND"
        assert await post(f"/v1beta/files?key={key}") == "NOT_FOUND"


@pytest.mark.parametrize("version", ["v1", "v1beta"])
async def test_a_client_that_asks_for_models_is_told_that_this_is_not_served(gateway, session, version):
    options = {"http_options": {"api_version": version}}
    async with gemini_client(gateway.url, session.api_key) as by_key:
        for models in (session.gemini.models, by_key.models):
            for asking in (models.list(config=options), models.get(model="policy", config=options)):
                with pytest.raises(errors.ClientError, match=r"404 NOT_FOUND.*models is not served"):
                    await asking
    by_query = await gateway.request("GET", f"/{version}/models?key={session.api_key}", key="")
    assert "models is not served" in by_query.error["message"]
    too_long = await gateway.request("POST", f"{session.path}/v1/{version}/models/policy:generateContent", HI)
    assert "without /v1" in too_long.error["message"]


@pytest.mark.parametrize("query", ["$alt=sse", "$alt=sse;enum-encoding=int"])
async def test_googles_other_spelling_of_alt(gateway, session, query):
    gateway.say("Hello.")
    response = await session.post(f"models/policy:streamGenerateContent?{query}", HI)
    assert response.headers["content-type"].startswith("text/event-stream")


async def test_a_stream_without_sse_is_one_json_array(gateway, session):
    gateway.say("One two three.", delay=0.001)
    response = await session.post("models/policy:streamGenerateContent", HI)
    texts = [content["parts"][0]["text"] for content in contents_of(response.json)]
    assert (response.headers["content-type"], "".join(texts)) == ("application/json", "One two three.")
    assert len(texts) > 1 and response.json[-1]["candidates"][0]["finishReason"] == "STOP"


@pytest.mark.parametrize("alt", ["sse", "json"])
async def test_a_failure_ends_a_stream_so_that_any_reader_sees_it(gateway, alt):
    session = await gateway.session(on_abort="fail")
    gateway.say("One two three.", hold=(hold := asyncio.Event()), hold_after=2)
    url = f"{session.base_url}/models/policy:streamGenerateContent?alt={alt}"
    async with gateway.http.post(url, json=HI) as response:
        gateway.engine.abort_all()
        hold.set()
        body = await response.read()
    last = events_of(body)[-1] if alt == "sse" else json.loads(body)[-1]
    assert (response.status, last["error"]["code"], last["error"]["status"]) == (200, 503, "UNAVAILABLE")
    assert alt == "json" or json.loads(body.rpartition(b"\n\n")[2]) == last


def test_no_character_of_a_reply_ends_a_line():
    text = "a\u2028b\u2029c\x85d\r\n"
    chunk = decode(Gemini, HI)[1].event(Delta("content", text))
    [line] = chunk.decode().strip().splitlines()
    assert contents_of(events_of(line.encode())) == [Gemini.message("model", text)]


def test_a_long_reply_is_few_contents_in_a_chats_history():
    writer, words = decode(Gemini, HI)[1], [f" w{number}" for number in range(4000)]
    chunks = [writer.event(Delta("content", word)) for word in words]
    assert all(chunks[:8])
    contents = contents_of(events_of(b"".join(chunks) + writer.event(reply_of("", "".join(words)))))
    assert "".join(content["parts"][0]["text"] for content in contents) == "".join(words)
    assert len(contents) < 150
