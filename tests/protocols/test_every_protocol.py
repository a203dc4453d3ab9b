"""What all the protocols must do alike, through their official clients."""

import asyncio
import json

import anthropic
import openai
import pytest
from google.genai import errors as genai

from tests.protocols.clients import (
    CLIENTS,
    SCHEMA,
    Chat,
    Gemini,
    Heard,
    Messages,
    Responses,
    call_text,
    every_client,
    thinking,
    whole_and_streamed,
)
from tools.support.gateway import trained_ids

AWKWARD = 'Zwölf 🦊, 100%s "quoted"\n\ndata: \\n'


def last_prompt(gateway):
    return gateway.decode(gateway.engine.log[-1].prompt)


def refusal_in(error):
    if isinstance(error, genai.APIError):
        return error.code, error.details["error"]["details"][0]["reason"]
    return error.status_code, error.response.json()["error"]["code"]


async def tool_episode(gateway, agent):
    calls = f"{call_text('read', path=' ü.py ', lines=3)}\n{call_text('read', path='b.py')}"
    sampled = gateway.say(f"{thinking('Two files.')}Looking.\n{calls}")
    sampled += gateway.say(thinking("Got them.") + AWKWARD)
    sampled += gateway.say("Bye.")
    first = await agent.tell("Compare them.").ask()
    agent.answer(first.call_ids, ["one", "two"])
    return sampled, [first, await agent.ask(), await agent.tell("Thanks.").ask()]


@every_client
@whole_and_streamed
async def test_a_tool_episode_is_one_row(gateway, session, client, stream):
    sampled, heard = await tool_episode(gateway, client(session, stream, "Be brief.", tools=True))

    calls = [("read", {"path": " ü.py ", "lines": 3}), ("read", {"path": "b.py"})]
    assert heard == [Heard("Looking.", "Two files.", calls), Heard(AWKWARD, "Got them."), Heard("Bye.")]
    assert [reply.usage for reply in heard] == [(len(e.prompt), len(e.ids)) for e in gateway.engine.log]
    [row] = await session.rows()
    assert trained_ids(row) == sampled
    assert [turn.id for turn in row.turns] == [reply.id for reply in heard]
    assert len({reply.id for reply in heard}) == 3
    assert all(not turn.notes for turn in row.turns)


async def test_one_conversation_gives_the_same_ids_in_every_protocol(gateway):
    rows = []
    for client in CLIENTS:
        session = await gateway.session()
        await tool_episode(gateway, client(session, system="Be brief.", tools=True))
        [row] = await session.rows()
        rows.append(row.prompt_ids + row.response_ids)
    assert rows == [rows[0]] * len(CLIENTS)
    assert "Be brief." in gateway.decode(rows[0])
    assert '"name": "read", "description": "Read a file.", "parameters"' in gateway.decode(rows[0])


async def test_an_episode_may_change_protocol(gateway, session):
    history = []
    for client in CLIENTS:
        gateway.say(f"Reply {len(history)}.")
        history.append(("user", "Go on."))
        agent = client(session, tools=True)
        agent.history = [client.message(*one) for one in history]
        history.append(("assistant", (await agent.ask()).text))
    [row] = await session.rows()
    assert row.num_turns == len(CLIENTS)


@every_client
@whole_and_streamed
@pytest.mark.parametrize(
    ("text", "limit", "expected"),
    [
        ("", 100, Heard("")),
        ("one two three four", 2, Heard("one two", cut=True)),
        ("<think>\none two three four", 4, Heard("", "one two", cut=True)),
        (call_text("read", path="a.py"), 5, Heard('<tool_call>\n{"name":', cut=True)),
    ],
    ids=["empty", "cut in text", "cut in reasoning", "cut in a call"],
)
async def test_an_empty_or_cut_reply_continues_the_row(
    gateway, session, client, stream, text, limit, expected
):
    agent = client(session, stream, tools=True)
    sampled = gateway.say(text)[:limit] + gateway.say("Done.")
    assert await agent.tell("Go.").ask(**{agent.limit: limit}) == expected
    await agent.tell("Go on.").ask()
    [row] = await session.rows()
    assert trained_ids(row) == sampled


@every_client
async def test_sampling_parameters_reach_the_engine(gateway, session, client):
    gateway.say("Hi.")
    asked = {"temperature": 0.5, "top_p": 0.25, "top_k": 7, "min_p": 0.125, "repetition_penalty": 1.5}
    asked |= {"frequency_penalty": 0.5, "presence_penalty": -1.0, "logit_bias": {"17": -100.0}}
    await client(session).tell("Hi.").ask(extra_body=asked, **{client.limit: 50})
    assert gateway.engine.log[0].sampling.items() >= (asked | {"max_new_tokens": 50}).items()


@every_client
async def test_template_kwargs_reach_the_template(gateway, session, client):
    gateway.say("Hi.")
    await client(session).tell("Hi.").ask(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert last_prompt(gateway).endswith("<think>\n\n</think>\n\n")


@every_client
async def test_structured_output_goes_to_the_engines_grammar(gateway, session, client):
    gateway.say('{"answer": 4}')
    heard = await client(session).tell("2 + 2?").ask(**client.structured(SCHEMA))
    assert heard.text == '{"answer": 4}'
    assert json.loads(gateway.engine.log[0].sampling["json_schema"]) == SCHEMA


@every_client
@whole_and_streamed
async def test_a_forced_tool_is_called(gateway, session, client, stream):
    agent = client(session, stream, tools=True).tell("Read it.")
    gateway.engine.script = lambda body: rest_of(gateway, body, call_text("read", path="a.py"))
    heard = await agent.ask(**client.forced("read"))
    assert '<tool_call>\n{"name": "read"' in last_prompt(gateway).rpartition("assistant")[2]
    assert heard == Heard("", calls=[("read", {"path": "a.py"})])
    agent.answer(heard.call_ids, ["text"])
    assert (await agent.ask(**client.any_tool)).calls == heard.calls
    [row] = await session.rows()
    assert row.num_turns == 2


def rest_of(gateway, body, call):
    prompt = gateway.decode(body["input_ids"]).rpartition("<|im_start|>")[2]
    return gateway.encode(call.removeprefix(prompt[prompt.index("<tool_call>") :]) + "<|im_end|>")


@every_client
@whole_and_streamed
async def test_an_overflow_is_a_400_in_the_words_that_agents_know(gateway, client, stream):
    session = await gateway.session(max_context_tokens=100)
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError, genai.ClientError)) as caught:
        await client(session, stream).tell("word " * 200).ask()
    caught.match(r"prompt is too long: \d+ tokens > 99 maximum. This model\\?'s maximum context length is 99")
    assert refusal_in(caught.value) == (400, "context_length_exceeded")
    gateway.say("Fits.")
    assert await client(session, stream).tell("word").ask(**{client.limit: 4096}) == Heard("Fits.")


@every_client
async def test_a_closed_session_is_an_error_in_the_protocols_shape(session, client):
    await session.finalize()
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError, genai.ClientError)) as caught:
        await client(session).tell("Hi.").ask()
    assert refusal_in(caught.value) == (410, "session_closed")
    if client is not Gemini:
        assert caught.value.response.json().get("type") == ("error" if client is Messages else None)


@every_client
async def test_a_fault_in_mid_stream_is_no_reply(gateway, session, client):
    gateway.say("one two three", broken="null_logprob", delay=0.01)
    agent = client(session, stream=True).tell("Hi.")
    with pytest.raises((openai.APIError, anthropic.APIError, genai.ServerError, RuntimeError)) as caught:
        await agent.ask()
    assert "cannot be trained on" in (
        agent.events[-1].response.error.message if client is Responses else str(caught.value)
    )
    assert (await session.summary())["turns"] == 0


@every_client
@pytest.mark.parametrize("after", [0, 3, 8, 15], ids=["at first", "in reasoning", "in text", "in a call"])
async def test_keep_alives_add_nothing_to_a_slow_reply(impatient_gateway, client, after):
    gateway, hold = impatient_gateway, asyncio.Event()
    session = await gateway.session()
    text = f"{thinking('Let me see.')}I will look.\n{call_text('read', path='a.py')}"
    sampled = gateway.say(text, hold=hold, hold_after=after) + gateway.say("Done.")
    asyncio.get_running_loop().call_later(0.1, hold.set)
    agent = client(session, stream=True, tools=True).tell("Go.")
    heard = await agent.ask()
    assert heard == Heard("I will look.", "Let me see.", [("read", {"path": "a.py"})])
    agent.answer(heard.call_ids, ["text"])
    await agent.ask()
    [row] = await session.rows()
    assert trained_ids(row) == sampled


@pytest.fixture(scope="module")
async def impatient_gateway(start_gateway):
    async with start_gateway("qwen3", keep_alive_seconds=0.02, replace_images=True) as gateway:
        yield gateway


@every_client
async def test_a_waiting_stream_gets_events_and_not_comments(impatient_gateway, client):
    gateway, hold = impatient_gateway, asyncio.Event()
    session = await gateway.session()
    gateway.say("Late.", hold=hold)
    agent = client(session).tell("Go.")
    url, body = f"{session.base_url}/{agent.stream_route}", agent.body(**agent.streamed)
    async with gateway.http.post(url, json=body) as response:
        events = [await response.content.readuntil(b"\n\n") for _ in range(5)]
        hold.set()
        assert b"Late" in await response.read()
    progress = {Chat: b'"delta":{}', Messages: b"text_delta", Responses: b"in_progress", Gemini: b'"text":""'}
    assert progress[client] in events[-1]


@every_client
async def test_an_image_can_be_replaced_and_every_turn_says_so(impatient_gateway, client):
    gateway = impatient_gateway
    session = await gateway.session()
    agent = client(session).tell([client.text("What is it?"), client.image])
    for _ in range(2):
        gateway.say("No idea.")
        await agent.ask()
        agent.tell("Guess.")
    assert "What is it?\n[An image was left out: this model reads text only.]" in last_prompt(gateway)
    [row] = await session.rows()
    assert [turn.notes for turn in row.turns] == [("image_replaced",)] * 2


async def test_both_vendors_clients_list_the_model(gateway):
    session = await gateway.session(max_context_tokens=999)
    [first] = [model async for model in session.openai.models.list()]
    [second] = [model async for model in session.anthropic.models.list()]
    assert (first.id, first.max_model_len) == (second.id, second.max_input_tokens) == (first.id, 999)
