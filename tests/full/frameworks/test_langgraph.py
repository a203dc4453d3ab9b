from tests.protocols.clients import call_text
from tests.support.ledger import assert_exact_and_once

EXAMPLE = ("arithmetic_tasks.jsonl", "langgraph_agent.py:solve")


def calculate(left, operation, right):
    return call_text("calculate", left=left, operation=operation, right=right)


def said_by(role, row):
    return [message["content"] for message in row.messages if message["role"] == role]


async def test_each_episode_is_one_exact_row_with_its_reward(gateway, run, say):
    say(calculate(1234, "*", 5678), calculate(7006652, "+", 9), "It is 7,006,661.")
    say(calculate(987, "*", 654) + "\n" + calculate(1, "/", 0), "It is 645498.")
    right, wrong = await run(*EXAMPLE)
    [first], [second] = right.trajectories, wrong.trajectories
    assert_exact_and_once([first, second], gateway.engine.log)
    assert (right.reward_score, first.num_turns, said_by("tool", first)) == (1, 3, ["7006652", "7006661"])
    assert (wrong.reward_score, wrong.finished, said_by("system", second)) == (
        0,
        True,
        ["End with the number."],
    )
    product, complaint = said_by("tool", second)
    assert product == "645498" and "ZeroDivisionError" in complaint


async def test_an_agent_that_never_answers_gets_0(gateway, run, say):
    say(*[calculate(1, "+", 1)] * 16)
    episodes = await run(*EXAMPLE)
    outcomes = [
        (one.reward_score, one.finished, [row.num_turns for row in one.trajectories]) for one in episodes
    ]
    assert outcomes == [(0, False, [8])] * 2
    assert_exact_and_once([one.main for one in episodes], gateway.engine.log)
