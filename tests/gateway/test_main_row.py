"""Which row holds the episode's answer."""

import pytest

from tests.gateway.agents import TOOLS, talk
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import assistant, system, trained_ids, user

SOLVER = [system("Solve."), user("Task.")]
EXAMPLE = [user("Is 1 right?"), assistant("Yes.")]


async def main_of(session, query=""):
    """Its trained text, and whether it is a guess."""
    gateway = session.gateway
    answer = (await gateway.request("POST", f"{session.path}/finalize{query}")).json
    main, *others = answer["trajectories"]
    assert main["kind"] == "main" and all(row["kind"] != "main" for row in others)
    trained = [token for token, mask in zip(main["response_ids"], main["response_mask"], strict=True) if mask]
    return gateway.decode(trained).replace("<|im_end|>", ""), answer["main_guessed"]


async def test_a_judge_with_an_example_in_its_prompt_is_passed_over(session):
    await talk(session, SOLVER, "1", "2", "3")
    await talk(session, [system("Judge."), *EXAMPLE, user("Is 3 right?")], "verdict")
    assert await main_of(session) == ("123", False)


async def test_a_judge_or_summary_that_is_shown_the_conversation_is_passed_over(session):
    history = await talk(session, SOLVER, "1", "2")
    await talk(session, [system("Judge."), *history[1:], user("Was that right?")], "verdict")
    assert await main_of(session) == ("12", False)


async def test_the_one_request_after_a_compaction_is_the_answer(session):
    await talk(session, SOLVER, "1", "2")
    await talk(session, [system("Search."), user("Find.")], "a", "b", "c")
    await talk(session, [system("Summarize."), user("All of it.")], "summary")
    await talk(session, [SOLVER[0], user("So far: summary")], "answer")
    assert await main_of(session) == ("answer", False)


async def test_an_answer_that_is_asked_for_without_the_tools_is_the_same_voice(session):
    history = await talk(session, SOLVER, "1", "2", tools=TOOLS)
    await talk(session, [*history, user("Answer now.")], "answer")
    assert await main_of(session) == ("answer", False)


async def test_other_tools_in_a_new_conversation_are_another_voice(session):
    await talk(session, SOLVER, "1", "2", tools=TOOLS)
    await talk(session, [SOLVER[0], *EXAMPLE, user("A title?")], "title")
    assert await main_of(session) == ("12", False)


@pytest.mark.parametrize("turns", [1, 2])
async def test_a_solver_and_then_a_critic_is_a_guess(session, turns):
    await talk(session, SOLVER, *["s"] * turns)
    await talk(session, [system("Criticize."), user("This.")], *["c"] * turns)
    assert await main_of(session) == ("c" * turns, True)


async def test_passing_over_a_last_request_with_no_system_prompt_is_a_guess(session):
    await talk(session, [user("Task.")], "1", "2", "3")
    await talk(session, [*EXAMPLE, user("Is 3 right?")], "verdict")
    assert await main_of(session) == ("123", True)


async def test_a_named_turn_makes_its_row_main_and_takes_the_shared_turns(gateway, session):
    history = [*await talk(session, SOLVER, "shared "), user("Answer.")]
    gateway.say("named ")
    named = (await session.ask(history)).json
    await talk(session, [*history, named["choices"][0]["message"], user("Tidy up.")], "after")
    await talk(session, history, "other ", "way")
    assert await main_of(session, f"?final_turn={named['id']}") == ("shared named after", False)
    assert await main_of(session) == ("shared other way", False)
    rows = await session.rows()
    assert_exact_and_once(rows, gateway.engine.log)
    assert [rows[0].messages[turn.message_index]["content"] for turn in rows[0].turns] == [
        "shared ",
        "other ",
        "way",
    ]


async def test_a_named_reply_is_main_though_the_agent_went_on_from_another(gateway, session):
    gateway.say("named")
    named = (await session.ask(SOLVER)).json["id"]
    await talk(session, SOLVER, "1", "2")
    assert await main_of(session, f"?final_turn={named}") == ("named", False)
    assert trained_ids((await session.rows())[1]) == gateway.encode("named<|im_end|>")


@pytest.mark.parametrize("turns", [1, 2])
async def test_a_solver_with_no_system_prompt_answers_after_its_sub_agent(session, turns):
    await talk(session, [user("Task.")], *["s"] * turns)
    await talk(session, [system("Search."), user("Find.")], "a", "b", "c")
    await talk(session, [user("So far: a summary")], "answer")
    assert await main_of(session) == ("answer", True)


async def test_one_answer_and_then_several_verdicts_is_a_guess(session):
    await talk(session, SOLVER, "answer")
    for rubric in ("Right?", "Short?"):
        await talk(session, [system("Judge."), user(rubric)], "verdict")
    assert await main_of(session) == ("verdict", True)


async def test_votes_are_no_guess(session):
    for _ in range(3):
        await talk(session, [user("Vote.")], "Yes.")
    assert await main_of(session) == ("Yes.", False)
