"""A window that slides over replies and observations that repeat."""

import random

import pytest

from tests.forks.agents import RULES, TASK, TOOLS, call
from tools.support.gateway import tool_result, user


@pytest.mark.parametrize("seed", range(8))
async def test_each_step_drops_its_oldest_messages_from_the_previous_request(agent, seed):
    choose, calls = random.Random(seed), seed % 2
    window, history, quotes, requests = choose.choice([2, 4, 6]), [], [], []
    for _ in range(9):
        move, seen = choose.choice(["left", "left", "up"]), choose.choice(["wall", "wall", "door"])
        requests.append([RULES, TASK, *history[-window:]])
        if calls:
            reply = await agent.ask(requests[-1], call(move), tools=TOOLS)
            history += [reply, tool_result(reply["tool_calls"][0], seen)]
            quotes.append(f'assistant: \nbash({{"cmd": "{move}"}})\ntool: {seen}')
        else:
            history += [await agent.ask(requests[-1], move), user(seen)]
            quotes.append(f"assistant: {move}\nuser: {seen}")
    forks, first = await agent.forks(), window // 2 + 1
    assert not any(forks[:first])
    for number, fork in enumerate(forks[first:], first):
        assert (fork.compared_id or fork.other_id) == agent.turn_ids[number - 1]
        if requests[number] == requests[number - 1]:
            assert fork.cause == "repeat"
        else:
            told = fork.change, fork.old_messages, fork.message_index, fork.before
            assert told == ("dropped", 2, 2, quotes[number - first])


async def test_going_back_to_an_earlier_request_is_no_window(agent):
    messages = [RULES, TASK]
    for cell in range(3):
        messages += [await agent.ask(messages, "left"), user(f"Cell {cell}.")]
    await agent.ask(messages[:4])
    assert (await agent.told())[-1] == ("repeat", None, 1, 0, 0)
