"""Echoes that add to a reply, or hold its reasoning in their text."""

import pytest

from tests.gateway.agents import TOOLS, call_text, talk
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import assistant, tool_result, user

NEXT = "<|im_end|>\n<|im_start|>user\nOn.<|im_end|>\n<|im_start|>assistant\n"
THOUGHT = "<think>\nLet me see.\n</think>\n\n"


async def go_on(session, echo):
    """The rows, and the context between the two replies."""
    gateway = session.gateway
    await talk(session, [user("Hi."), assistant(echo), user("On.")], "Done.")
    first, second = gateway.engine.log
    rows = await session.rows()
    assert_exact_and_once(rows, gateway.engine.log)
    return rows, gateway.decode(second.prompt[len(first.prompt) + len(first.ids) :])


@pytest.mark.parametrize(
    ("sampled", "stop", "echo", "context"),
    [
        ("<code>\nx = 1\n</code>", "</code>", "<code>\nx = 1\n</code>", ""),
        ("<code>\nx = 1\n</code>\n", "</code>", "<code>\nx = 1</code>", ""),
        (
            "<code>\nx = 1\n</code>\n",
            "</code>",
            "<code>\nx = 1\n</code>\nCalling tools: a",
            "Calling tools: a",
        ),
        ("x = 1\nObservation:", "Observation:", "x = 1\n</code>", "</code>"),
        ("</code>", "</code>", "</code>", ""),
        ("x END", "END", "x END <|im_end|> y", " <|im_end|> y"),
    ],
)
async def test_what_is_added_after_a_stop_string_is_context(gateway, session, sampled, stop, echo, context):
    gateway.say(sampled, end="", stop_string=stop)
    await session.chat([user("Hi.")], stop=[stop])
    [row], between = await go_on(session, echo)
    assert between == context + NEXT
    assert row.response_ids.count(gateway.encode("<|im_end|>")[0]) == 3


@pytest.mark.parametrize(
    ("sampled", "echo", "context"),
    [
        ("<code>x = 1 + 2", "<code>x = 1</code>", "</code>"),
        ("<think>\nLet me see it", "I ran out.", "\n</think>\n\nI ran out."),
    ],
)
async def test_what_is_added_after_a_length_cut_is_context(gateway, session, sampled, echo, context):
    kept = len(gateway.encode(sampled.rpartition(" + ")[0] or sampled.rpartition(" ")[0]))
    gateway.say(sampled)
    await session.chat([user("Hi.")], max_tokens=kept)
    [_], between = await go_on(session, echo)
    assert between == context + NEXT


@pytest.mark.parametrize(
    ("stop", "echo"),
    [
        (None, "x = 1 and more"),
        ("END", "x = 2END"),
        ("END", "So: x = 1"),
        (None, "<think>Mine.</think>x = 1"),
    ],
)
async def test_any_other_change_forks_and_is_shown_to_the_model(gateway, session, stop, echo):
    gateway.say(f"x = 1{stop or ''}", end="" if stop else "<|im_end|>", stop_string=stop)
    await session.chat([user("Hi.")], stop=stop)
    rows, _ = await go_on(session, echo)
    assert [row.num_turns for row in rows] == [1, 1]


async def test_a_later_change_to_what_was_added_forks_there(gateway, session):
    gateway.say("x END", end="", stop_string="END")
    await session.chat([user("Hi.")], stop=["END"])
    for added in ("END one", "END two"):
        await talk(session, [user("Hi."), assistant(f"x {added}"), user("On.")], "Done.")
    rows = await session.rows()
    assert_exact_and_once(rows, gateway.engine.log)
    fork = rows[0].turns[1].fork
    assert (fork.cause, fork.message_index, fork.before, fork.after) == ("reply", 1, "END one", "END two")
    assert "x END two<|im_end|>" in gateway.decode(rows[0].response_ids)


@pytest.mark.parametrize(
    "echo",
    [
        f"{THOUGHT}Four.",
        "<think>Let me see.</think>Four.",
        " <think>Let…</think> Four.",
        "<think></think>Four.",
    ],
)
async def test_reasoning_that_is_put_into_the_text_is_the_same_reply(gateway, session, echo):
    await talk(session, [user("Hi.")], f"{THOUGHT}Four.")
    [_], between = await go_on(session, echo)
    assert between == NEXT.removeprefix("<|im_end|>")


async def test_so_it_is_beside_a_call_and_before_an_added_stop_string(gateway, session):
    history = await talk(session, [user("Hi.")], THOUGHT + call_text(path="a"), tools=TOOLS)
    history[1] = {"role": "assistant", "content": THOUGHT, "tool_calls": history[1]["tool_calls"]}
    history.append(tool_result(history[1]["tool_calls"][0], "Saved."))
    gateway.say(f"{THOUGHT}x END", end="", stop_string="END")
    await session.chat(history, tools=TOOLS, stop=["END"])
    await talk(session, [*history, assistant(f"{THOUGHT}x END"), user("On.")], "Done.", tools=TOOLS)
    [row] = await session.rows()
    assert_exact_and_once([row], gateway.engine.log)
    assert gateway.decode(row.response_ids).count("Let me see.") == 2


async def test_of_two_equal_texts_the_reasoning_in_the_text_picks_its_own(gateway, session):
    for reasoning in ("First.", "Second."):
        await talk(session, [user("Hi.")], f"<think>\n{reasoning}\n</think>\n\nFour.")
    await talk(session, [user("Hi."), assistant("<think>First.</think>Four."), user("On.")], "Done.")
    assert "First." in gateway.decode(gateway.engine.log[-1].prompt)
