import numpy as np
import pytest
from playwright.async_api import expect

from client_sdk import Batch, GatewayClient, TaskResult
from tests.full.viewer.browsers import follow
from tests.viewer.batches import VOCABULARY, episode, long_row
from tests.viewer.dialogue import agent_of
from tools.support.gateway import assistant, system, user

TASK = "What is 6 times 7?"
SHOTS = [system("Be brief."), user("What is 1 + 1?"), assistant("2"), user("What is 2 + 2?"), assistant("4")]


def text(words):
    return {"type": "text", "text": words}


def prompts(page):
    return page.locator("a.tr > :nth-last-child(2)")


def asked(*messages, **sample):
    """Two turns, without `message_index`, as an earlier release saved them."""
    row = long_row(2, 2, 2)
    row.messages = [*messages, assistant("Let me see."), user("Go on."), assistant("42")]
    return episode(row, sample=sample)


async def test_the_task_is_found_in_any_shape_of_sample_or_row(page, show):
    reminder = "<system-reminder>\nToday is Monday.\n</system-reminder>"
    episodes = [
        episode(sample={"raw_prompt": TASK}),
        episode(sample={"raw_prompt": [*SHOTS, user(TASK)]}),
        episode(sample={"raw_prompt": [*SHOTS, user([text(TASK)]), assistant("It is")]}),
        episode(sample={"prompt": np.array([*SHOTS, user(TASK)])}),
        episode(sample={"raw_prompt": [text(TASK)]}),
        episode(sample={"raw_prompt": [system(TASK)]}),
        asked(*SHOTS, user(f"Solve this: {TASK}"), raw_prompt=TASK),
        asked(*SHOTS, user(TASK)),
        asked(*SHOTS, user(TASK), assistant("It is"), raw_prompt=None),
        asked(user([text(reminder), text(TASK)]), user(reminder)),
        asked(user("# AGENTS.md instructions for /x\n<INSTRUCTIONS>Be good.</INSTRUCTIONS>"), user(TASK)),
        asked(user(TASK), user("Think first."), puzzle=TASK),
        asked(user(f"You are a careful agent.\n{TASK}"), question=TASK),
    ]
    await show(Batch(episodes, VOCABULARY))
    await expect(prompts(page)).to_have_text([TASK] * len(episodes))


async def test_examples_within_one_text_are_skipped_and_still_searched(page, show):
    tasks = [f"Q: 1 + 1\nA: 2\n\nQ: {question}\nA:" for question in ("6 * 7", "6 * 8")]
    await show(Batch([episode(sample={"raw_prompt": task}) for task in tasks]), 'filter="A: 2 Q: 6"')
    await expect(prompts(page)).to_have_text(["… Q: 6 * 7 A:", "… Q: 6 * 8 A:"])


@pytest.mark.parametrize(("shots", "select"), [(SHOTS, "all"), (SHOTS[:1], "main")])
async def test_an_agent_that_edits_its_history_keeps_its_task(page, show, gateway, shots, select):
    async def solve(*, session):
        agent, messages = agent_of(gateway, session), [*shots, user(TASK)]
        gateway.say("Let me see.")
        await agent.chat(messages)
        gateway.say("42")
        await agent.chat([*messages, assistant("Hm."), user("Go on.")])
        return TaskResult(reward=1.0)

    async with GatewayClient(gateway.url, admin_key=gateway.admin_key) as client:
        await show(await client.run_batch([{}], solve, n=2, concurrency=1, select=select))
    await expect(prompts(page)).to_have_text([TASK] * 2)
    await follow(page, "list=groups")
    await expect(page.locator("a.tr > :last-child")).to_have_text([TASK])
    await follow(page, "group=0")
    await expect(page.locator(".shared").get_by_text(TASK)).to_be_visible()
    await expect(page.get_by_text(TASK)).to_have_count(1)
    await expect(page.get_by_text("What is 1 + 1?")).to_be_hidden()
    if shots == SHOTS:
        await page.locator(".shared summary").press("Enter")
        await expect(page.get_by_text("What is 1 + 1?")).to_be_visible()
