"""What a replica reads from Redis: for many sub-agents, with too small a cache, and to list sessions."""

import asyncio
import secrets
import time
from dataclasses import replace
from itertools import product

from benchmarks.load import Agent, cpu_seconds, run_side_by_side
from benchmarks.peak import Peak
from benchmarks.stack import check_row
from benchmarks.workloads import WORKLOADS
from client_sdk import GatewayClient
from client_sdk.records import Session
from gateway_service.runtime.replica import SessionCache
from gateway_service.stores.redis import open_redis

EARLIER_SUB_AGENTS = 200
SHORTFALLS = (10, 30)
EARLIER_TURNS, WARM_UP_ROUNDS, MEASURED_ROUNDS = 4, 2, 4
CREATED_AT_ONCE = 100


async def sub_agents(stack, targets, counts=(20, 200)):
    """Sub-agents of one long session all reach a replica that has not cached it."""
    figures = {}
    await stack.plan(workload := replace(WORKLOADS["swe"], sessions=1, turns=2))
    for count in counts:
        cold = await stack.gateway(f"{count} sub-agents")
        await stack.collect(*await run_side_by_side(stack.http, workload, [cold]))
        crowd = [Agent(stack.http, workload, targets[0], number) for number in range(EARLIER_SUB_AGENTS)]
        await crowd[0].begin()
        for agent in crowd:
            agent.session = crowd[0].session
            await agent.turn(0)
            agent.target = cold
        stored, sent, cpu = stack.stored_bytes(), _sent_by_redis(stack), cpu_seconds(cold.pids)
        peak = Peak(cold.pids[0])
        await asyncio.gather(*(agent.turn(1) for agent in crowd[:count]))
        figures[cold.name] = {
            "peak_mb": peak.growth() / 1e6,
            "redis_mb_of_the_session": stored / 1e6,
            "read_mb": (_sent_by_redis(stack) - sent) / 1e6,
            "cpu_ms": 1000 * (cpu_seconds(cold.pids) - cpu) / count,
        }
        await _check_and_delete(stack, cold, crowd)
    return figures


async def shortfall(stack, targets, counts=(20, 200)):
    """Sessions take turns in a fixed order, on a replica whose cache is too small for them.

    The measured turns are short side questions, so that the sessions keep their size.
    """
    figures = {}
    for count, percent in product(counts, SHORTFALLS):
        await stack.plan(workload := replace(WORKLOADS["swe"], sessions=count, turns=EARLIER_TURNS))
        [run] = await run_side_by_side(stack.http, workload, [targets[0]])
        await stack.plan(WORKLOADS["short"])
        before, stored = await _cached_bytes(stack, run.agents), stack.stored_bytes() / count
        sessions = {agent.session: [agent] for agent in run.agents}
        await _side_questions(stack, targets[0], sessions)
        growth = await _cached_bytes(stack, run.agents) - before
        needed = before + growth * (1 + WARM_UP_ROUNDS + (MEASURED_ROUNDS + 1) / 2)
        flags = ["--cache-bytes", round(needed * (1 - percent / 100))]
        target = await stack.gateway(f"{count} sessions, {percent}% short", flags=flags)
        for _ in range(WARM_UP_ROUNDS):
            await _side_questions(stack, target, sessions)
        cpu = cpu_seconds(target.pids)
        reads = [
            read for _ in range(MEASURED_ROUNDS) for read in await _side_questions(stack, target, sessions)
        ]
        figures[target.name] = {
            "missed_percent": 100 * sum(read > stored / 2 for read in reads) / len(reads),
            "cpu_ms": 1000 * (cpu_seconds(target.pids) - cpu) / len(reads),
        }
        for agents in sessions.values():
            await _check_and_delete(stack, target, agents)
    return figures


async def listing(stack, targets, counts=(2_000, 20_000)):
    """All sessions through the SDK, which asks for 100 to a page."""
    target, made, figures = targets[0], [], {}
    for count in counts:
        made += await _empty_sessions(stack, target, count - len(made))
        began, sent = time.perf_counter(), _sent_by_redis(stack)
        cpu = cpu_seconds(target.pids + target.store_pids)
        async with _client(target) as gateway:
            listed = await gateway.list_sessions()
        figures[f"{count} sessions"] = {
            "seconds": time.perf_counter() - began,
            "cpu_us_a_session": 1e6 * (cpu_seconds(target.pids + target.store_pids) - cpu) / count,
            "read_bytes_a_session": (_sent_by_redis(stack) - sent) / count,
        }
        assert [summary.session_id for summary in listed] == sorted(made), "the list is not of all, in order"
    return figures


async def _empty_sessions(stack, target, count):
    """The gateway makes one. The others get its header straight in Redis, which is far quicker."""
    await (first := Agent(stack.http, WORKLOADS["short"], target, 0)).begin()
    others = [secrets.token_hex(16) for _ in range(count - 1)]
    async with open_redis(stack.redis.url) as store:
        header = (await store.counts(first.session)).header
        for start in range(0, len(others), CREATED_AT_ONCE):
            names = others[start : start + CREATED_AT_ONCE]
            await asyncio.gather(*(store.create(name, name, header, 3600) for name in names))
    return [first.session, *others]


async def _side_questions(stack, target, sessions):
    """One more agent asks in each session. Gives the bytes that Redis sent during each turn."""
    reads = []
    with stack.redis.client() as client:
        sent = _sent_to_all(client)
        for session, agents in sessions.items():
            agents.append(
                agent := Agent(stack.http, WORKLOADS["short"], target, agents[0].number + len(agents))
            )
            agent.session = session
            await agent.turn(0)
            before, sent = sent, _sent_to_all(client)
            reads.append(sent - before)
    return reads


async def _cached_bytes(stack, agents):
    async with open_redis(stack.redis.url) as store:
        cache = SessionCache(store, 2**40)
        for agent in agents:
            await cache.open(agent.session, lambda header, status: None)
        return cache.bytes


async def _check_and_delete(stack, target, agents):
    """Each of a session's agents has one row, and they began in this order."""
    session = Session(agents[0].session, "", "", "")
    async with _client(target) as gateway:
        rows = await gateway.finalize(session)
    (await stack.http.delete(f"{target.create_url}/{session.session_id}")).release()
    for row, agent in zip(sorted(rows, key=lambda row: row.turns[0].began_at), agents, strict=True):
        check_row(row, agent)


def _client(target):
    return GatewayClient(target.create_url.removesuffix("/sessions"))


def _sent_by_redis(stack):
    with stack.redis.client() as client:
        return _sent_to_all(client)


def _sent_to_all(client):
    return client.info("stats")["total_net_output_bytes"]
