"""How the agent's echo of its history decides what the model sees."""

import pytest

from tests.gateway.agents import TOOLS, call_text, talk, with_arguments
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import assistant, system, tool_result, trained_ids, user


async def checked_rows(session):
    rows = await session.rows()
    assert_exact_and_once(rows, session.gateway.engine.log)
    return rows


def last_prompt(gateway):
    return gateway.decode(gateway.engine.log[-1].prompt)


async def test_unusual_ids_survive_an_echo_without_reasoning_and_with_reordered_arguments(gateway, session):
    spelled_out = [token for letter in "banana" for token in gateway.encode(letter)]
    assert spelled_out != gateway.encode("banana")
    tail = gateway.encode(f"\n{call_text(path='a', text='b')}<|im_end|>")
    sampled = gateway.encode("<think>\nHm.\n</think>\n\n") + spelled_out + tail
    gateway.engine.say(sampled)
    reply = await session.chat([user("Edit.")], tools=TOOLS)
    assert (reply["content"].strip(), reply["reasoning_content"].strip()) == ("banana", "Hm.")

    echo = with_arguments(reply, text="b", path="a") | {"reasoning_content": None}
    gateway.say("Done.")
    await session.chat([user("Edit."), echo, tool_result(echo["tool_calls"][0], "ok")], tools=TOOLS)

    first, second = gateway.engine.log
    assert second.prompt[: len(first.prompt) + len(sampled)] == first.prompt + sampled
    [row] = await checked_rows(session)
    assert (row.kind, row.num_turns, row.prompt_ids) == ("main", 2, first.prompt)
    between = row.response_ids[row.turns[0].end : row.turns[1].start]
    assert gateway.decode(between) == (
        "\n<|im_start|>user\n<tool_response>\nok\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


async def test_a_row_describes_its_turns_and_messages(gateway, session):
    first_ids = gateway.say("One.")
    first = (await session.ask([system("Be brief."), user("Count.")])).json
    second_ids = gateway.say("Two.")
    messages = [system("Be brief."), user("Count."), assistant("One."), user("More.")]
    second = (await session.ask(messages)).json

    [row] = await session.rows()
    assert row.messages == [*messages, assistant("Two.")]
    assert [(turn.id, turn.parent_id) for turn in row.turns] == [
        (first["id"], None),
        (second["id"], first["id"]),
    ]
    assert [row.response_ids[turn.start : turn.end] for turn in row.turns] == [first_ids, second_ids]
    assert [(span.start, span.end) for turn in row.turns for span in turn.weight_versions] == [
        (turn.start, turn.end) for turn in row.turns
    ]


async def test_an_edited_text_reply_forks_after_the_turn_before(gateway, session):
    history = await talk(session, [user("Count.")], "One.", "Two.")
    gateway.say("Four.")
    await session.chat([*history[:-1], assistant("Three."), user("More.")])

    assert "Three." in last_prompt(gateway)
    assert "Two." not in last_prompt(gateway)
    main, branch = await checked_rows(session)
    assert gateway.decode(trained_ids(main)) == "One.<|im_end|>Four.<|im_end|>"
    assert (branch.kind, gateway.decode(trained_ids(branch))) == ("branch", "Two.<|im_end|>")
    fork = main.turns[1].fork
    assert (fork.cause, fork.other_id, fork.message_index) == ("reply", branch.turns[1].id, 3)
    assert (fork.before, fork.after) == ("assistant: Two.", "assistant: Three.")
    assert await gateway.metric('gateway_forks_total{cause="reply"}') == 1
    assert (await session.summary())["forks"] == 1


async def test_echoing_one_of_two_calls_is_an_edit(gateway, session):
    gateway.say(f"Both.\n{call_text(path='first')}\n{call_text(path='second')}")
    reply = await session.chat([user("Edit.")], tools=TOOLS)
    kept = reply["tool_calls"][:1]
    gateway.say("Done.")
    await session.chat([user("Edit."), reply | {"tool_calls": kept}, tool_result(kept[0], "ok")], tools=TOOLS)

    assert "first" in last_prompt(gateway)
    assert "second" not in last_prompt(gateway)
    assert len(await checked_rows(session)) == 2


@pytest.mark.parametrize(
    ("change", "rows"),
    [
        (lambda reply: with_arguments(reply, path="tidied"), 1),
        (lambda reply: reply | {"content": None}, 1),
        (lambda reply: reply | {"content": "I will edit. And delete."}, 2),
        (lambda reply: reply | {"content": "edit."}, 2),
        (lambda reply: reply | {"tool_calls": [reply["tool_calls"][0] | {"id": "mine"}]}, 1),
        (
            lambda reply: with_arguments(
                reply | {"tool_calls": [{"id": "mine", "type": "function"}]}, path="b"
            ),
            2,
        ),
    ],
    ids=[
        "rewritten arguments",
        "dropped text",
        "added text",
        "cut text",
        "own id",
        "own id and other arguments",
    ],
)
async def test_which_echoes_of_a_call_continue_the_row(gateway, session, change, rows):
    gateway.say(f"I will edit.\n{call_text(path='a')}")
    echo = change(await session.chat([user("Edit.")], tools=TOOLS))
    gateway.say("Done.")
    await session.chat([user("Edit."), echo, tool_result(echo["tool_calls"][0], "ok")], tools=TOOLS)
    assert len(await checked_rows(session)) == rows


async def test_a_rewritten_echo_is_forgiven_only_in_its_first_form(gateway, session):
    gateway.say(call_text(path="sampled"))
    reply = await session.chat([user("Edit.")], tools=TOOLS)
    result = tool_result(reply["tool_calls"][0], "ok")
    history = await talk(
        session, [user("Edit."), with_arguments(reply, path="tidied"), result], "A.", tools=TOOLS
    )
    assert "sampled" in last_prompt(gateway)

    history[1] = with_arguments(reply, path="pruned")
    await talk(session, [*history, user("More.")], "B.", tools=TOOLS)
    assert "pruned" in last_prompt(gateway)
    assert "sampled" not in last_prompt(gateway)
    assert len(await checked_rows(session)) == 2


async def test_echoed_reasoning_breaks_a_tie_and_otherwise_the_latest_wins(gateway, session):
    replies = []
    for thought in ("early", "late"):
        gateway.say(f"<think>\n{thought}\n</think>\n\nSame.")
        replies.append(await session.chat([user("Hi.")]))
    await talk(session, [user("Hi."), replies[0], user("More.")], "A.")
    assert "early" in last_prompt(gateway)
    await talk(session, [user("Hi."), assistant(" Same.\n"), user("Other.")], "B.")
    assert "late" in last_prompt(gateway)
    await checked_rows(session)


async def test_messages_that_the_agent_wrote_itself_are_context(gateway, session):
    history = await talk(session, [user("Example?"), assistant("An example."), user("Now you.")], "Mine.")
    await talk(session, [*history, user("And?"), assistant("Written."), user("Well?")], "Last.")
    [row] = await checked_rows(session)
    assert gateway.decode(trained_ids(row)) == "Mine.<|im_end|>Last.<|im_end|>"
    assert "An example." in last_prompt(gateway)
    assert "Written." in last_prompt(gateway)


@pytest.mark.parametrize(
    ("first", "parameters", "cause", "after"),
    [
        ([system("Rules, changed."), user("Hi.")], {}, "system_prompt", "Rules, changed."),
        ([system("Rules."), user("Hello.")], {}, "message", "user: Hello."),
        ([system("Rules."), user("Hi.")], {"tools": TOOLS}, "tools", "Replace a file's text."),
        (
            [system("Rules."), user("Hi.")],
            {"chat_template_kwargs": {"enable_thinking": False}},
            "template_kwargs",
            '"enable_thinking": false',
        ),
    ],
)
async def test_a_fork_names_the_first_thing_that_differs(session, first, parameters, cause, after):
    history = await talk(session, [system("Rules."), user("Hi.")], "One.")
    await talk(session, [*first, history[-1], user("More.")], "Two.", **parameters)
    main, branch = await checked_rows(session)
    assert (main.turns[0].fork.cause, branch.turns[0].fork) == (cause, None)
    assert after in main.turns[0].fork.after


async def test_changed_tools_are_named_where_there_is_no_system_prompt(session):
    await talk(session, [user("Hi.")], "One.")
    await talk(session, [user("Hi.")], "Two.", tools=TOOLS)
    main, _ = await checked_rows(session)
    assert main.turns[0].fork.cause == "tools"


async def test_a_fork_shows_the_stretch_of_a_long_message_that_differs(session):
    for day in ("Monday", "Tuesday"):
        await talk(session, [system(f"{'Rules. ' * 2000}It is {day}.{' More.' * 2000}"), user("Hi.")], "One.")
    fork = (await session.rows())[0].turns[0].fork
    assert "It is Monday." in fork.before
    assert "It is Tuesday." in fork.after
    assert len(fork.after) < 1000


async def test_append_keeps_earlier_reasoning_where_template_history_forks(gateway):
    thinking = "<think>\nSecret.\n</think>\n\nOne."
    appending = await gateway.session()
    await talk(appending, [user("Count.")], thinking, "Two.")
    assert "Secret." in last_prompt(gateway)
    assert len(await checked_rows(appending)) == 1

    gateway.engine.log.clear()
    fresh = await gateway.session(history="template")
    await talk(fresh, [user("Count.")], thinking, "Two.")
    assert last_prompt(gateway) == (
        "<|im_start|>user\nCount.<|im_end|>\n<|im_start|>assistant\nOne.<|im_end|>\n"
        "<|im_start|>user\nGo on (1).<|im_end|>\n<|im_start|>assistant\n"
    )
    main, branch = await checked_rows(fresh)
    assert (main.turns[0].fork.cause, branch.kind) == ("template", "branch")
    assert [message["content"] for message in main.messages] == ["Count.", "One.", "Go on (1).", "Two."]


async def test_template_history_stays_one_row_while_the_render_extends_it(start_gateway):
    async with start_gateway("qwen2_5") as gateway:
        session = await gateway.session(history="template")
        await talk(session, [user("Count.")], "One.", "Two.", "Three.")
        [row] = await checked_rows(session)
        assert (row.num_turns, len(row.messages)) == (3, 6)


async def test_the_session_decides_thinking(gateway):
    session = await gateway.session(template_kwargs={"enable_thinking": False})
    await talk(session, [user("Hi.")], "One.", chat_template_kwargs={"enable_thinking": True})
    assert last_prompt(gateway).endswith("<think>\n\n</think>\n\n")


async def test_an_id_above_the_vocabulary_is_trained_and_stays_in_context(gateway, session):
    sampled = [*gateway.encode("One"), 151_900, *gateway.encode(".<|im_end|>")]
    gateway.engine.say(sampled)
    reply = await session.chat([user("Count.")])
    assert reply["content"] == "One."
    await talk(session, [user("Count."), reply, user("More.")], "Two.")
    [row] = await checked_rows(session)
    assert trained_ids(row)[: len(sampled)] == sampled
