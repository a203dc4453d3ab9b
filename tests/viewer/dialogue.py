"""Episodes with several agents and with every ending, through a real gateway. The replies are scripted."""

import asyncio

from client_sdk import GatewayClient, InfrastructureError, TaskResult
from tools.support.gateway import SessionUnderTest, system, tool_result, user

AGENTS = {"solver": {}, "critic": {}, "customer": {"train": False}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
WISH, ANSWER = "I need a table for two.", "Booked for eight."


def agent_of(gateway, session):
    return SessionUnderTest(gateway, session.session_id, session.base_url, "", session.api_key)


async def ask(agent, model, reply, *messages, **parameters):
    """The reply's id, and its message."""
    agent.gateway.say(reply)
    response = await agent.ask([system(f"You are the {model}."), *messages], model=model, **parameters)
    assert response.status == 200, response.body
    return response.json["id"], response.json["choices"][0]["message"]


async def use_a_slow_tool(agent):
    """The customer speaks. Then the solver calls `look`, which takes 0.05 s, and answers."""
    await ask(agent, "customer", WISH, user("Begin."))
    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    _, reply = await ask(agent, "solver", call, user(WISH), tools=TOOLS)
    await asyncio.sleep(0.05)
    result = tool_result(reply["tool_calls"][0], "Free.")
    await ask(agent, "solver", "Done.", user(WISH), reply, result, tools=TOOLS)


async def record(gateway, play, **options):
    async def runner(*, session, repeat_index):
        return await play(agent_of(gateway, session), repeat_index)

    async with GatewayClient(gateway.url, admin_key=gateway.admin_key, patience=1) as client:
        return await client.run_batch([{}], runner, concurrency=1, select="all", **options)


async def booking(gateway):
    """Two episodes with one reward, in which the critic's differs. The solver's first call is malformed."""

    async def play(agent, repeat):
        await ask(agent, "customer", WISH, user("Begin."))
        first, call = await ask(agent, "solver", "<tool_call>\n{oops\n</tool_call>", user(WISH), tools=TOOLS)
        last, _ = await ask(agent, "solver", ANSWER, user(WISH), call, user("Again."), tools=TOOLS)
        await ask(agent, "critic", "Fine.", user(ANSWER))
        rewards = {"agent_rewards": {"critic": 4.0 * repeat}, "turn_rewards": {first: -0.25}}
        return TaskResult(reward=1.0, final_turn=last, **rewards)

    return await record(gateway, play, n=2, agents=AGENTS)


async def masked(gateway):
    """In 0, the critic has no reward. 1 is unfinished, and 2 is unscored."""

    async def play(agent, repeat):
        last, _ = await ask(agent, "solver", ANSWER, user(WISH))
        await ask(agent, "critic", "Fine.", user(ANSWER))
        outcomes = [{"agent_rewards": {"solver": 1.0}}, {"reward": 1.0, "finished": False}, {}]
        return TaskResult(final_turn=last, **outcomes[repeat])

    return await record(gateway, play, n=3, agents=AGENTS, mask_unfinished_episode=True)


async def endings(gateway):
    """0 is run again, and its main row is a guess. 1 runs out of turns. In 2, only the customer speaks."""
    losses = [InfrastructureError("The sandbox went away.")]

    async def play(agent, repeat):
        if losses:
            raise losses.pop()
        if repeat == 2:
            await ask(agent, "customer", WISH, user("Begin."))
            raise RuntimeError("The solver did not start.")
        await ask(agent, "solver", ANSWER, user(WISH))
        await ask(agent, "critic", "Fine.", user(ANSWER))
        if repeat == 1:
            refusal = await agent.ask([user("More?")], model="solver")
            raise RuntimeError(refusal.error["code"])
        return TaskResult(reward=1.0)

    return await record(gateway, play, n=3, agents=AGENTS, retries=1, max_turns=2, limit_reward=-1.0)
