import json

import pydantic
import pytest

from tests.protocols.clients import Chat, call_text, thinking, whole_and_streamed
from tools.support.gateway import assistant, system, tool_result, trained_ids, user


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@whole_and_streamed
async def test_logprobs_are_the_engines(gateway, session, stream):
    gateway.say("Hello 🦊")
    agent = Chat(session, stream).tell("Hi.")
    await agent.ask(logprobs=True, top_logprobs=2)
    entries = agent.reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode().startswith("Hello 🦊")
    assert [entry.logprob for entry in entries] == gateway.engine.log[0].logprobs[: len(entries)]
    assert [other.logprob for other in entries[0].top_logprobs] == [
        entries[0].logprob,
        entries[0].logprob - 1,
    ]


@whole_and_streamed
@pytest.mark.parametrize("stop", ["o th", ["never", "o th"]])
async def test_the_text_ends_before_a_stop_string(gateway, session, stream, stop):
    sampled = gateway.say("one two three", end="", stop_string="o th") + gateway.say("Done.")
    agent = Chat(session, stream).tell("Count.")
    assert (await agent.ask(stop=stop)).text == "one tw"
    assert agent.reply.choices[0].finish_reason == "stop"
    await agent.tell("Go on.").ask()
    [row] = await session.rows()
    assert trained_ids(row) == sampled


@pytest.mark.parametrize(
    ("mark", "options"),
    [({"prefix": True}, {}), ({}, {"continue_final_message": True, "add_generation_prompt": False})],
)
async def test_a_prefill_is_context(gateway, session, mark, options):
    sampled = gateway.say(" upon a time") + gateway.say("The end.")
    reply = await session.chat([user("A story."), assistant("Once") | mark], **options)
    assert reply["content"] == " upon a time"
    assert gateway.decode(gateway.engine.log[0].prompt).endswith("Once")
    await session.chat([user("A story."), assistant("Once upon a time"), user("And?")])
    [row] = await session.rows()
    assert trained_ids(row) == sampled


async def test_an_unmarked_last_assistant_message_is_followed_by_a_new_one(gateway, session):
    gateway.say("More.")
    await session.chat([user("A story."), assistant("Once")])
    assert gateway.decode(gateway.engine.log[0].prompt).endswith("Once<|im_end|>\n<|im_start|>assistant\n")


async def test_the_parse_helper_gets_its_model(gateway, session):
    class Sum(pydantic.BaseModel):
        answer: int

    gateway.say('{"answer": 4}')
    reply = await session.openai.chat.completions.parse(
        model="m", messages=[user("2+2")], response_format=Sum
    )
    assert reply.choices[0].message.parsed == Sum(answer=4)


async def test_json_mode_asks_the_engine_for_any_object(gateway, session):
    gateway.say("{}")
    await session.chat([user("JSON, please.")], response_format={"type": "json_object"})
    assert json.loads(gateway.engine.log[0].sampling["json_schema"]) == {"type": "object"}


async def test_a_stream_has_usage_only_when_asked(gateway, session):
    gateway.say("Hi.")
    stream = await session.openai.chat.completions.create(model="m", messages=[user("Hi.")], stream=True)
    chunks = [chunk async for chunk in stream]
    assert all(len(chunk.choices) == 1 and chunk.usage is None for chunk in chunks)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


async def test_null_and_switched_off_parameters_are_as_good_as_absent(gateway, session):
    gateway.say("Hi.")
    nulls = dict.fromkeys(["tools", "tool_choice", "audio", "temperature", "stream", "response_format"])
    assert (await session.ask([user("Hi.")], **nulls, functions=[], stop=[], n=1, store=False)).status == 200


async def test_what_harbor_adds_to_a_request_is_accepted(gateway, session):
    sampled = gateway.say("Hi.")
    added = {"session_id": "trial-7", "return_token_ids": True}
    await session.openai.chat.completions.create(
        model="m", messages=[user("Hi.")], logprobs=True, extra_body=added
    )
    [row] = await session.rows()
    assert trained_ids(row) == sampled


async def test_the_echoes_of_chat_harnesses_stay_in_one_row(gateway, session):
    """Text in parts, JSON spelled anew, trimmed reasoning, a client's own fields, `user` after `tool`."""
    sampled = gateway.say(thinking("Look.") + call_text("read", path="a", lines=1)) + gateway.say("Done.")
    history = [system("Be brief."), user(parts("Context.", "Task."))]
    [call] = (await session.chat(history, tools=[Chat.tool]))["tool_calls"]
    call["function"]["arguments"] = '{"lines":1,"path":"a"}'
    echo = {"tool_calls": [call | {"index": 0}], "function_call": None, "provider_specific_fields": {"a": 1}}
    history += [assistant("") | echo, tool_result(call, parts("text")), user("Keep going.")]
    await session.chat(history, tools=[Chat.tool], max_tokens=10**6, reasoning_effort="high")
    [row] = await session.rows()
    assert trained_ids(row) == sampled
    assert "Context.\nTask." in gateway.decode(row.prompt_ids)


async def test_a_strict_tool_is_noted(gateway, session):
    gateway.say("Hi.")
    await session.chat([user("Hi.")], tools=[{"function": {"name": "ping", "strict": True}}])
    [row] = await session.rows()
    assert row.turns[0].notes == ("strict_not_enforced",)
