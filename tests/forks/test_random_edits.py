"""A known edit to one of several random conversations is named, against the turn that had that message."""

import random

import pytest

from tests.forks.agents import RULES
from tools.support.gateway import assistant, user

CHANGES = "dropped", "inserted", "replaced", "edited", "moved"


def edited(messages, change, at, choose):
    """The new messages, and how many old and new ones the change has. The last reply is kept."""
    count = choose.randint(1, len(messages) - 2 - at)
    fresh = [choose.choice([user, assistant])(f"Note {number}") for number in range(choose.randint(1, 3))]
    head, rest = messages[:at], messages[at:]
    if change == "dropped":
        return head + rest[count:], count, 0
    if change == "inserted":
        return head + fresh + rest, 0, len(fresh)
    if change == "replaced":
        fresh += [user("A summary")] * (len(fresh) == count)
        return head + fresh + rest[count:], count, len(fresh)
    if change == "edited":
        return [*head, rest[0] | {"content": "Reworded"}, *rest[1:]], 1, 1
    return [*head, *rest[1:-1], rest[0], rest[-1]], 1, 1


@pytest.mark.parametrize("seed", range(30))
async def test_a_known_edit_is_named(agent, seed):
    choose, change = random.Random(seed), CHANGES[seed % len(CHANGES)]
    opening = choose.choice([[], [RULES]])
    conversations = [[*opening, user(f"Task {number}")] for number in range(3)]
    holders = []
    """For each message of the first conversation, the request that brought it."""
    for number in [*choose.sample([0, 0, 0, 1, 1, 2], k=4), 0, 0]:
        messages = conversations[number]
        messages.append(await agent.ask(messages))
        if number == 0:
            holders += [len(agent.turn_ids) - 1] * (len(messages) - len(holders))
        messages.append(user(f"Question {len(agent.turn_ids)}?"))
    await agent.ask([*opening, user("Write a title.")])
    messages = conversations[0]
    at = choose.randrange(len(opening), len(messages) - 2)
    sent, old, new = edited(messages, change, at, choose)
    await agent.ask(sent)
    cause = "reply" if change == "edited" and messages[at]["role"] == "assistant" else "message"
    assert (await agent.told())[-1] == (cause, change, holders[at], old, new)
    assert (await agent.forks())[-1].message_index == at
