import pytest

from tests.protocols.clients import Messages, call_text, thinking, whole_and_streamed
from tools.support.gateway import assistant, system, trained_ids, user

CACHED = {"cache_control": {"type": "ephemeral"}}


def block(text, **more):
    return {"type": "text", "text": text, **more}


def last_prompt(gateway):
    return gateway.decode(gateway.engine.log[-1].prompt)


@whole_and_streamed
async def test_thinking_is_signed_and_calls_have_their_stop_reason(gateway, session, stream):
    gateway.say(thinking("Look.") + call_text("read", path="a"))
    agent = Messages(session, stream, tools=True).tell("Go.")
    await agent.ask(thinking={"type": "enabled", "budget_tokens": 1024})
    assert [part.type for part in agent.reply.content] == ["thinking", "tool_use"]
    assert agent.reply.content[0].signature
    assert agent.reply.stop_reason == "tool_use"


@whole_and_streamed
async def test_a_stop_sequence_is_named(gateway, session, stream):
    gateway.say("one two three", end="", stop_string="o th")
    agent = Messages(session, stream).tell("Count.")
    assert (await agent.ask(stop_sequences=["never", "o th"])).text == "one tw"
    assert (agent.reply.stop_reason, agent.reply.stop_sequence) == ("stop_sequence", "o th")


@whole_and_streamed
async def test_a_last_assistant_message_is_a_prefill(gateway, session, stream):
    sampled = gateway.say(" upon a time") + gateway.say("The end.")
    agent = Messages(session, stream).tell("A story.")
    agent.history.append(assistant([{"type": "thinking", "thinking": "Hm.", "signature": ""}, block("Once")]))
    assert (await agent.ask()).text == " upon a time"
    assert last_prompt(gateway).endswith("Once")
    agent.history[1:] = [assistant([block("Once"), block(" upon a time")])]
    await agent.tell("And?").ask()
    [row] = await session.rows()
    assert trained_ids(row) == sampled
    assert row.turns[0].notes == ("prefill_reasoning_dropped",)


async def test_counts_include_the_reasoning_that_the_agent_dropped(gateway, session):
    gateway.say(thinking("A long thought, which is kept.") + "Hello.")
    gateway.say("Bye.")
    agent = Messages(session, stream=True, system="Be brief.", tools=True).tell("Hi.")
    await agent.ask()
    agent.history[-1] = assistant("Hello.")
    counted = await session.anthropic.messages.count_tokens(**agent.tell("Bye.").body())
    assert (await session.summary())["turns"] == 1
    start, *_ = [
        event
        async for event in await session.anthropic.messages.create(**agent.body(max_tokens=9, stream=True))
    ]
    assert "which is kept" in last_prompt(gateway)
    assert counted.input_tokens == start.message.usage.input_tokens == len(gateway.engine.log[-1].prompt)


async def test_a_prompt_too_long_to_sample_can_be_counted(gateway):
    session = await gateway.session(max_context_tokens=100)
    counted = await session.anthropic.messages.count_tokens(model="policy", messages=[user("word " * 200)])
    assert counted.input_tokens > 200


async def test_claude_codes_shapes_stay_in_one_row(gateway, session):
    """A billing line that changes, cache marks that move, system messages in between, tidied calls."""
    extras = {
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
    }
    history, sampled = [user([block("A reminder."), block("The task.")])], []
    for turn in range(3):
        sampled += gateway.say(thinking("Next.") + call_text("read", path=f"{turn}.py  "))
        body = {
            "system": [block(f"x-anthropic-billing-header: hash={turn};"), block("Be brief.", **CACHED)],
            "messages": [*history, system([block(f"Notice {turn}.", **CACHED)])],
            "tools": [Messages.tool],
        }
        thought, call = (await session.post("messages?beta=true", body | extras)).json["content"]
        call["input"] = {"path": f"{turn}.py", "lines": 2000}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "text", "is_error": False}
        history += [system(f"Notice {turn}."), assistant([thought | {"signature": ""}, call]), user([result])]
    [row] = await session.rows()
    assert trained_ids(row) == sampled
    assert all("billing_line_removed" in turn.notes for turn in row.turns)
    assert "billing" not in last_prompt(gateway)
    assert all(text in last_prompt(gateway) for text in ("Be brief.", "Notice 0.", "Notice 2."))


async def test_any_other_change_to_the_system_prompt_forks(gateway, session):
    agent = Messages(session)
    for text in ("It is Monday.", "It is Tuesday."):
        gateway.say("Fine.")
        await agent.tell("Hi.").ask(system=f"x-anthropic-billing-header: hash=1;\n{text}")
    assert len(await session.rows()) == 2
    assert last_prompt(gateway).startswith("<|im_start|>system\nIt is Tuesday.")


def exchange(result):
    call = {"type": "tool_use", "id": "c1", "name": "read", "input": {}}
    return [user("Go."), assistant([call]), user([{"type": "tool_result", "tool_use_id": "c1", **result}])]


@pytest.mark.parametrize(
    ("body", "note", "shown"),
    [
        ({"messages": exchange({"is_error": True, "content": "Oops."})}, "error_flag_dropped", "Oops."),
        (
            {"messages": exchange({"content": [{"type": "tool_reference", "tool_name": "grep"}]})},
            "tool_search_result_as_text",
            "Tools loaded: grep",
        ),
        (
            {
                "messages": [
                    user("Go."),
                    assistant([{"type": "redacted_thinking"}, block("Ok.")]),
                    user("So?"),
                ]
            },
            "encrypted_reasoning_dropped",
            "Ok.",
        ),
        ({"tools": [Messages.tool, {"type": "web_search_20250305"}]}, "hosted_tool_left_out", "Read a file."),
        ({"tools": [Messages.tool | {"defer_loading": True}]}, "deferred_tool_shown", "Read a file."),
        (
            {"tools": [Messages.tool | {"input_examples": [{"path": "z.py"}]}]},
            "tool_examples_in_description",
            "z.py",
        ),
    ],
)
async def test_each_change_is_noted(gateway, session, body, note, shown):
    gateway.say("Fine.")
    assert (await Messages(session, tools=True).tell("Go.").post(**body)).status == 200
    [row] = await session.rows()
    assert row.turns[0].notes == (note,)
    assert shown in last_prompt(gateway)
