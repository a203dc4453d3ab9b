"""Requests of 60,000 tokens, each of its own session, that wait for an engine that has paused."""

import asyncio
import io
from dataclasses import replace

import msgspec

from benchmarks.load import JSON, Agent
from benchmarks.peak import Peak
from benchmarks.workloads import WORKLOADS, decode, encode, source_text

PROMPT_TOKENS = 60_000
AT_ONCE = 64


async def waiting(stack, targets):
    """A replica's peak memory, when it is sent a tenth of `--max-requests`, and all of them."""
    await stack.plan(workload := replace(WORKLOADS["short"], turns=1))
    text = decode(encode(source_text()[: 6 * PROMPT_TOKENS])[:PROMPT_TOKENS])
    figures = {}
    for count, is_first in ((410, True), (410, False), (4096, False)):
        target = await stack.gateway(f"{count} {'first' if is_first else 'later'} turns")
        agents = [Agent(stack.http, workload, target, number) for number in range(count)]
        peak = Peak(target.pids[0])
        for agent in agents:
            agent.messages = [{"role": "user", "content": text}]
        await _each(agents, Agent.begin)
        if not is_first:
            await _each(agents, lambda agent: agent.turn(0))
        held = await _hold(stack, agents)
        grown = peak.growth()
        figures[target.name] = {"admitted": held, "peak_mb": grown / 1e6, "mb_a_request": grown / held / 1e6}
        for agent in agents:
            (await stack.http.delete(f"{target.create_url}/{agent.session}")).release()
    return figures


async def _each(agents, act):
    for start in range(0, len(agents), AT_ONCE):
        await asyncio.gather(*map(act, agents[start : start + AT_ONCE]))


async def _hold(stack, agents):
    """Gives how many reached the engine. The others must be told to ask again."""
    (await stack.http.post(f"{stack.engine_url}/pause_generation", json={"mode": "in_place"})).release()
    asking = [asyncio.create_task(_ask(agent)) for agent in agents]
    while (held := await stack.engine_requests()) + sum(task.done() for task in asking) < len(agents):
        await asyncio.sleep(0.5)
    (await stack.http.post(f"{stack.engine_url}/continue_generation")).release()
    statuses = await asyncio.gather(*asking)
    assert sorted(statuses) == [200] * held + [429] * (len(agents) - held)
    return held


async def _ask(agent):
    url = agent.target.urls[0].format(session=agent.session) + "/chat/completions"
    body = io.BytesIO(msgspec.json.encode({"model": "policy", "messages": agent.messages}))
    async with agent.http.post(url, data=body, headers=JSON) as response:
        if response.status == 200:
            assert (await response.json())["usage"]["prompt_tokens"] > PROMPT_TOKENS
        return response.status
