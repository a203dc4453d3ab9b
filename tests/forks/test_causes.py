"""What real agents do to their histories, and what the `fork` record says of it."""

import pytest

from tests.forks.agents import REMINDER, RULES, TASK, TOOLS, Agent, call
from tools.support.gateway import assistant, system, tool_result, user

TITLE = user("Write a title for this conversation.")
TITLER = system("You write short titles.")
OPENINGS = {"system prompt": [RULES], "none": []}

any_opening = pytest.mark.parametrize("opening", OPENINGS.values(), ids=OPENINGS)


@any_opening
@pytest.mark.parametrize("keeps_task", [False, True])
@pytest.mark.parametrize("window", [2, 5])
async def test_a_window_that_slides_on_every_turn(agent, opening, keeps_task, window):
    kept, history = [*opening, *[TASK] * keeps_task], [TASK] * (not keeps_task)
    expected, start, root = [], 0, 0
    for number in range(6):
        dropped, start = max(0, len(history) - window) - start, max(0, len(history) - window)
        expected.append(("message", "dropped", root, dropped, 0) if dropped else None)
        root = number if dropped else root
        history += [await agent.ask(kept + history[start:]), user(f"Question {number}?")]
    assert await agent.told() == expected


async def test_a_window_that_drops_the_system_prompt_too(agent):
    messages = await agent.talk([RULES, TASK], 3)
    await agent.ask(messages[-3:])
    assert (await agent.told())[-1] == ("message", "dropped", 0, 5, 0)


@pytest.mark.parametrize("replies", [["Left.", "Up.", "Right.", "Down."], ["Left.", "Left.", "Up.", "Left."]])
async def test_a_window_over_messages_that_repeat(agent, replies):
    messages = [RULES, TASK]
    for reply in replies:
        messages += [await agent.ask(messages, reply), user("Continue.")]
    await agent.ask([RULES, *messages[5:]])
    assert (await agent.told())[-1] == ("message", "dropped", 0, 4, 0)


def with_other_arguments(reply):
    [sampled] = reply["tool_calls"]
    arguments = sampled["function"]["arguments"].replace("{", '{"timeout": 60, ')
    return reply | {"tool_calls": [sampled | {"function": {"name": "bash", "arguments": arguments}}]}


def with_own_id(reply):
    reply["tool_calls"][0]["id"] = f"own-{reply['tool_calls'][0]['function']['arguments'][-6]}"
    return reply


@pytest.mark.parametrize("tidy", [dict, with_other_arguments, with_own_id])
async def test_dropped_calls_are_no_edited_reply_however_they_were_echoed(agent, tidy):
    messages = await agent.work([RULES, TASK], 3, tidy)
    await agent.ask([*messages[:2], *messages[-2:]], tools=TOOLS)
    assert await agent.told() == [None, None, None, ("message", "dropped", 0, 4, 0)]


async def test_a_window_over_an_agent_that_repeats_one_call(agent):
    history = []
    for _ in range(7):
        reply = await agent.ask([RULES, TASK, *history[-4:]], call("pytest"), tools=TOOLS)
        history += [reply, tool_result(reply["tool_calls"][0], "1 failed")]
    assert (await agent.told())[3:] == [("message", "dropped", other, 2, 0) for other in (1, 3, 4, 5)]


@any_opening
async def test_a_history_that_is_kept_in_one_message(agent, opening):
    text = TASK["content"]
    for number in range(3):
        reply = await agent.ask([*opening, user(text)])
        text += f"\n{reply['content']}\nObservation: {f'line {number} ' * 20}"
    assert await agent.told() == [None, *(("message", "edited", other, 1, 1) for other in (0, 1))]


async def test_a_first_reply_that_is_thrown_away_begins_no_new_conversation(agent):
    await agent.ask([RULES, TASK])
    await agent.ask([RULES, TASK, user("Answer in JSON.")])
    assert (await agent.told())[-1] == ("message", "diverged", 0, 1, 1)


@any_opening
async def test_the_first_window_of_a_very_long_conversation(agent, opening):
    earlier = [(user, assistant)[number % 2](f"Line {number}.") for number in range(300)]
    messages = await agent.talk([*opening, *earlier, TASK], 2)
    await agent.ask([TITLER, TITLE])
    await agent.ask([*opening, *messages[-3:]])
    assert (await agent.told())[-1] == ("message", "dropped", 0, 302, 0)


async def test_a_dropped_middle(agent):
    messages = await agent.talk([RULES, TASK], 5)
    await agent.ask(messages[:5] + messages[9:])
    fork = (await agent.forks())[-1]
    assert (await agent.told())[-1] == ("message", "dropped", 2, 4, 0)
    assert (fork.message_index, fork.after) == (5, "")
    assert fork.before == "user: Question 2?\nassistant: Answer 2.\nuser: Question 3?\nassistant: Answer 3."


async def test_old_tool_results_are_elided_one_more_on_each_turn(agent):
    messages = await agent.work([RULES, TASK], 3)
    for place in (3, 5, 7):
        messages[place] = messages[place] | {"content": "[elided]"}
        reply = await agent.ask(messages, call("ls"), tools=TOOLS)
        messages += [reply, tool_result(reply["tool_calls"][0], "a.py")]
    assert (await agent.told())[3:] == [("message", "edited", other, 1, 1) for other in (1, 3, 4)]
    assert [fork.message_index for fork in (await agent.forks())[3:]] == [3, 5, 7]


async def test_the_latest_tool_result_is_shortened_and_sent_again(agent):
    messages = await agent.work([RULES, TASK], 1)
    await agent.ask(messages, tools=TOOLS)
    await agent.ask([*messages[:-1], messages[-1] | {"content": "[too long]"}], tools=TOOLS)
    assert (await agent.told())[-1] == ("message", "edited", 1, 1, 1)


@pytest.mark.parametrize("speaker", [user, assistant, system])
@pytest.mark.parametrize(("head", "tail", "replaced"), [(2, 0, 7), (1, 3, 6), (2, 3, 5)])
async def test_a_summary_takes_the_place_of_messages(agent, speaker, head, tail, replaced):
    messages = await agent.talk([RULES, TASK], 4)
    summary = await agent.ask([system("You summarize."), user(str(messages))], "So far, nothing works.")
    ending = messages[-tail:] if tail else [user("Go on.")]
    await agent.ask([*messages[:head], speaker(summary["content"]), *ending])
    asked, compacted = (await agent.told())[-2:]
    assert asked[1] == "new"
    assert compacted == ("message", "replaced", 0, replaced, 1 if tail else 2)


async def test_a_summary_with_nothing_else_is_a_new_conversation(agent):
    await agent.talk([RULES, TASK], 3)
    await agent.ask([RULES, user("In short: nothing works yet.")])
    assert (await agent.told())[-1][:2] == ("message", "new")


@pytest.mark.parametrize(("place", "other"), [(1, 0), (2, 0), (3, 1), (4, 1)])
async def test_an_inserted_reminder(agent, place, other):
    messages = await agent.talk([RULES, TASK], 3)
    await agent.ask([*messages[:place], REMINDER, *messages[place:]])
    fork = (await agent.forks())[-1]
    assert (await agent.told())[-1] == ("message", "inserted", other, 0, 1)
    assert (fork.message_index, fork.before, fork.after) == (place, "", f"user: {REMINDER['content']}")


async def test_a_reminder_that_is_always_last(agent):
    messages = [RULES, TASK]
    for number in range(4):
        messages += [await agent.ask([*messages, REMINDER]), user(f"Question {number}?")]
    assert await agent.told() == [None, *(("message", "moved", other, 1, 1) for other in range(3))]
    assert {fork.after for fork in (await agent.forks())[1:]} == {f"user: {REMINDER['content']}"}


@pytest.mark.parametrize("turn", [0, 1, 2])
async def test_an_edited_reply(agent, turn):
    messages = await agent.talk([RULES, TASK], 3)
    messages[2 + 2 * turn] = assistant("Something else entirely")
    await agent.ask(messages)
    assert (await agent.told())[-1] == ("reply", "edited", turn, 1, 1)


async def test_a_reply_that_is_edited_in_a_window_is_still_a_reply(agent):
    window = [RULES, *(await agent.talk([RULES, TASK], 3))[3:]]
    window += [await agent.ask(window), user("And?")]
    window[2] = assistant("Shorter.")
    await agent.ask(window)
    assert (await agent.told())[-1] == ("reply", "edited", 3, 1, 1)


async def test_a_reply_that_is_sent_back_in_another_form(agent):
    messages = await agent.talk([RULES, TASK], 3)
    messages[2] = assistant(messages[2]["content"] + "\n")
    await agent.ask(messages)
    assert (await agent.told())[-1] == ("reply", "reformatted", 1, 0, 0)
    assert (await agent.forks())[-1].message_index == 2


TITLE_REQUESTS = {
    "quoting": [user(f"Write a title for: {TASK['content']}")],
    "before the task": [TITLE, TASK],
}


@pytest.mark.parametrize("titler", [[TITLER], [RULES], []], ids=["other", "same", "none"])
@pytest.mark.parametrize("request_", TITLE_REQUESTS.values(), ids=TITLE_REQUESTS)
@pytest.mark.parametrize("when", ["before", "between", "after"])
async def test_a_title_request_is_never_what_a_conversation_is_compared_with(agent, titler, request_, when):
    async def title(now):
        if now == when:
            await agent.ask([*titler, *request_], "A title")

    await title("before")
    messages = await agent.talk([RULES, TASK], 3)
    await title("between")
    await agent.ask([RULES, *messages[3:]])
    await title("after")
    first, *rest = filter(None, await agent.told())
    slid, new = (first, *rest) if when == "after" else (*rest, first)
    assert slid == ("message", "dropped", int(when == "before"), 2, 0)
    assert new[1] == "new"


async def test_a_new_conversation_has_no_text_of_another(agent):
    await agent.talk([RULES, TASK], 2)
    await agent.ask([TITLER, TITLE])
    fork = (await agent.forks())[-1]
    assert (fork.message_index, fork.before, fork.after) == (None, "", f"user: {TITLE['content']}")


async def test_a_title_request_with_the_whole_history_is_not_the_nearest_either(agent):
    messages = await agent.talk([RULES, TASK], 3)
    await agent.ask([TITLER, *messages[1:-1], TITLE])
    await agent.ask([RULES, *messages[3:]])
    assert (await agent.told())[-2:] == [
        ("system_prompt", "edited", 0, 1, 1),
        ("message", "dropped", 0, 2, 0),
    ]


async def test_a_side_question_changes_no_message(agent):
    messages = await agent.talk([RULES, TASK], 2)
    await agent.ask([*messages[:-1], TITLE])
    await agent.ask(messages)
    assert await agent.told() == [None, None, None, ("message", "diverged", 2, 1, 1)]


@pytest.mark.parametrize("same_replies", [False, True])
async def test_many_sub_agents_take_turns(agent, same_replies):
    histories = [[RULES, user(f"{number} is your task.")] for number in range(20)]
    for round_ in range(3):
        for number, messages in enumerate(histories):
            sent = [RULES, *messages[3:]] if round_ == 2 else messages
            reply = await agent.ask(sent, "Done." if same_replies else None)
            messages += [reply, user(f"Step {round_} of {number}." if same_replies else "Continue.")]
    told = await agent.told()
    assert {one[1] for one in told[1:20]} <= {"new", "new_similar"}
    assert told[20:] == [None] * 20 + [("message", "dropped", number, 2, 0) for number in range(20)]


async def test_a_timestamp_in_the_system_prompt(agent):
    messages = [TASK]
    for minute in range(3):
        now = system(f"{'Be careful. ' * 200}It is 10:0{minute}.{' Be quick.' * 200}")
        messages += [await agent.ask([now, *messages]), user(f"Question {minute}?")]
        await agent.ask([TITLER, user(f"Name step {minute}.")])
    assert (await agent.told())[::2] == [
        None,
        *(("system_prompt", "edited", other, 1, 1) for other in (0, 2)),
    ]


@pytest.mark.parametrize(
    ("cause", "parameters"),
    [("tools", {"tools": TOOLS}), ("template_kwargs", {"chat_template_kwargs": {"enable_thinking": False}})],
)
async def test_other_tools_or_options(agent, cause, parameters):
    messages = await agent.talk([RULES, TASK], 2)
    await agent.ask([RULES, TITLE], **parameters)
    await agent.ask(messages, **parameters)
    assert (await agent.told())[2:] == [(cause, "new", 0, 0, 0), (cause, "edited", 0, 0, 0)]


async def test_the_order_of_a_schemas_keys_is_no_change_of_tools(agent):
    messages = await agent.talk([RULES, TASK], 2, tools=TOOLS)
    parameters = {"cmd": {"type": "string"}, "cwd": {"type": "string"}}
    for kept, keys in ((messages, parameters), ([RULES, *messages[3:]], dict(reversed(parameters.items())))):
        await agent.ask(kept, tools=[{"type": "function", "function": {"name": "bash", "parameters": keys}}])
    assert (await agent.told())[-1] == ("message", "dropped", 2, 2, 0)


async def test_a_retry_is_known_after_any_number_of_other_requests(agent):
    for task in [TASK, *(user(f"Task {number}.") for number in range(18)), TASK, TASK]:
        await agent.ask([RULES, task])
    assert (await agent.told())[-2:] == [("repeat", None, 0, 0, 0), ("repeat", None, 19, 0, 0)]


async def test_the_vote_that_was_taken_is_the_nearest(agent):
    messages = await agent.talk([RULES, TASK], 1)
    window = [RULES, *messages[2:]]
    votes = [await agent.ask(window) for _ in range(3)]
    await agent.ask([RULES, window[-1], votes[1], user("Why?")])
    assert (await agent.told())[-1] == ("message", "dropped", 2, 1, 0)


async def test_examples_are_neither_replies_nor_history(agent):
    examples = [RULES, user("2+2?"), assistant("4")]
    messages = await agent.talk([*examples, TASK], 2)
    await agent.ask([*examples, user("Name a prime.")])
    await agent.ask([*examples[:2], assistant("Four"), *messages[3:]])
    assert (await agent.told())[2:] == [("message", "new", 0, 0, 0), ("message", "edited", 0, 1, 1)]


async def test_another_agent_is_compared_with_its_own_conversation(gateway):
    agent = Agent(await gateway.session(agents={"solver": {}, "critic": {}}))
    messages = await agent.talk([RULES, TASK], 2, model="solver")
    await agent.ask(messages, model="critic")
    await agent.ask([RULES, *messages[3:]], model="solver")
    assert (await agent.told())[2:] == [("agent", None, 0, 0, 0), ("message", "dropped", 0, 2, 0)]


async def test_the_template_is_blamed_only_for_what_the_agent_did_not_do(gateway):
    agent, messages = Agent(await gateway.session(history="template")), [RULES, TASK]
    for number in range(3):
        reply = await agent.ask(messages, f"<think>\nHm.\n</think>\n\nAnswer {number}.")
        messages += [reply, user(f"Question {number}?")]
    await agent.ask(messages[:-2])
    await agent.ask([*messages[:3], *messages[5:]])
    assert (await agent.told())[1:] == [
        ("template", None, 0, 0, 0),
        ("template", None, 1, 0, 0),
        ("repeat", None, 2, 0, 0),
        ("message", "dropped", 1, 2, 0),
    ]


async def test_the_metric_counts_the_cause_that_the_record_has(gateway, agent):
    async def counts():
        return [await gateway.metric(f'gateway_forks_total{{cause="{one}"}}') for one in ("message", "reply")]

    messages, (dropped, edited) = await agent.talk([TASK], 3), await counts()
    await agent.ask([TASK, *messages[3:]])
    assert await counts() == [dropped + 1, edited]


WORDS = " ".join(f"w{number}" for number in range(2000))


@pytest.mark.parametrize(
    ("old", "new"),
    [("", " extra"), (" gone", ""), (" Monday", " Wednesday"), ("", " long" * 70), (" 你好", " 再见了")],
)
@pytest.mark.parametrize("later", ["", " and a second change"])
async def test_excerpts_differ_only_where_the_texts_do(agent, old, new, later):
    head, tail = WORDS[:4888], WORDS[4888:]
    messages = await agent.talk([system(head + old + tail), TASK], 1)
    await agent.ask([system(head + new + tail + later), *messages[1:]])
    fork = (await agent.forks())[-1]
    assert fork.before.replace(old, "") == fork.after.replace(new, "")
    assert old in fork.before and new in fork.after
    assert len(fork.after) < 700
