"""A coding agent's session, through a real gateway. The replies and their logprobs are scripted."""

import asyncio
import json
import random
import re

from client_sdk import GatewayClient, TaskResult
from tools.support.gateway import SessionUnderTest, system, tool_result, user

TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"cmd": {"type": "string"}}}}]
TASKS = ["test_last_page fails. Fix it.", "The last page of results is missing.", "Make the tests pass."]
REWARDS = [1.0, 0.0, 0.75, 0.25, 1.0, 1.0, 1.0, 1.0, 0.0, 0.5, None, 1.0]
FAILURE = "FAILED test_last_page: assert 2 == 3\n1 failed, 11 passed"
SOURCE = "def page_count(items, size):\n    return len(items) // size"
ANSWER = "Fixed: `page_count` now rounds up, and all 12 tests pass."


def say(gateway, thought, text, **options):
    reply = f"<think>\n{thought}\n</think>\n\n{text}"
    draw = random.Random(reply)
    pieces = [gateway.decode([token]) for token in gateway.encode(f"{reply}<|im_end|>")]
    logprobs = [-(draw.random() ** 4) * (5 if re.fullmatch(r" \w+", piece) else 0.05) for piece in pieces]
    gateway.say(reply, logprobs=logprobs, **options)


def call(command):
    return f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'cmd': command}})}\n</tool_call>"


async def fix_the_bug(gateway, session, task=TASKS[0]):
    """The agent shortens an old tool result, which forks; then the weights change in mid-reply."""
    messages = [system("You are a coding agent."), user(task)]

    async def step(thought, command, result, **options):
        say(gateway, thought, call(command), **options)
        reply = await session.chat(messages, tools=TOOLS)
        messages.extend([reply, tool_result(reply["tool_calls"][0], result)])

    gateway.engine.update_version("step-41")
    await step("First, see how it fails.", "pytest -q", FAILURE)
    await step("One page too few. Find the count.", "cat pages.py", f"PAGE_SIZE = 20\n\n{SOURCE}")
    await step("Who else calls it?", "grep -rn page_count", "api.py:14")
    del messages[-2:]
    messages[-1] = messages[-1] | {"content": f"[2 lines omitted]\n{SOURCE}"}
    hold, asked = asyncio.Event(), len(gateway.engine.log)
    thought = "Floor division drops a last page that is not full, so the count has to round up instead."
    fix = "sed -i 's|len(items) // size|-(-len(items) // size)|' pages.py"
    editing = asyncio.create_task(step(thought, fix, "exit 0", hold=hold, hold_after=14))
    exchange = await gateway.engine.asked(asked + 1)
    while len(exchange.ids) < 14:
        await asyncio.sleep(0.005)
    gateway.engine.update_version("step-42")
    hold.set()
    await editing
    await step("Run the tests again.", "pytest -q", "12 passed")
    say(gateway, "All green.", ANSWER)
    await session.chat(messages, tools=TOOLS)
    say(gateway, "", "Round the page count up")
    await session.chat([system("You write commit titles."), user(ANSWER)])


async def give_up(gateway, session, task):
    say(gateway, "It may be flaky.", "I could not reproduce the failure.")
    await session.chat([system("You are a coding agent."), user(task)], tools=TOOLS)


async def record_batch(gateway):
    """Three groups of four, with `REWARDS`. The runner of the unscored episode raises."""
    rewards = iter(REWARDS)

    async def solve(*, session, raw_prompt, **_):
        if (reward := next(rewards)) is None:
            raise RuntimeError("The sandbox did not start.")
        agent = SessionUnderTest(gateway, session.session_id, session.base_url, "", session.api_key)
        await (fix_the_bug if reward > 0.5 else give_up)(gateway, agent, raw_prompt)
        return TaskResult(reward=reward, accuracy=reward == 1, finished=True, extra_info={"repo": "pager"})

    async with GatewayClient(gateway.url, admin_key=gateway.admin_key) as client:
        return await client.run_batch([{"raw_prompt": task} for task in TASKS], solve, n=4, concurrency=1)
