"""Each measure takes the running stack and its targets, and gives figures by target."""

import asyncio
import io
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median, quantiles
from tempfile import TemporaryDirectory

import msgspec

from benchmarks.asynchronous import asynchronous
from benchmarks.cache import listing, shortfall, sub_agents
from benchmarks.forks import forks
from benchmarks.game import game
from benchmarks.load import JSON, Run, run_side_by_side
from benchmarks.rounds import cost_by_turn, rounds
from benchmarks.screenshots import screenshots
from benchmarks.streams import cumulative, first_token, stream, swe_stream
from benchmarks.templated import templated
from benchmarks.waiting import waiting
from benchmarks.workloads import MIXTURE, MODEL, WORKLOADS, source_text


async def swe(stack, targets):
    """CPU a turn, also with turns alternating over two replicas."""
    targets = [*targets, await stack.floor(), await stack.gateway("two replicas", replicas=2)]
    results = await rounds(stack, WORKLOADS["swe"], targets, 2)
    return {name: cost_by_turn(runs) for name, runs in results.items()}


async def short(stack, targets):
    results = await rounds(stack, WORKLOADS["short"], targets, 5)
    return {name: cost_by_turn(runs) for name, runs in results.items()}


async def latency(stack, targets):
    """One `swe` session at a time: the agent's wait, less the engine's own time."""
    figures = {}
    for target in targets:
        added = []
        for number in range(4):
            await stack.plan(workload := replace(WORKLOADS["swe"], sessions=1))
            [run] = await run_side_by_side(stack.http, workload, [target], number)
            pairs = zip(run.agents[0].latencies, await stack.engine_seconds(), strict=True)
            added += [1000 * (total - engine) for total, engine in pairs]
        figures[target.name] = {"added_ms_median": median(added), "added_ms_p99": quantiles(added, n=100)[98]}
    return figures


async def footprint(stack, target, workload):
    """Runs `workload` on a target that holds no other session."""
    await stack.plan(workload)
    await run_side_by_side(
        stack.http, replace(workload, sessions=min(16, workload.sessions), turns=2), [target]
    )
    memory, stored = target.memory(), stack.stored_bytes()
    [run] = await run_side_by_side(stack.http, workload, [target])
    request_bytes = fmean(agent.sent_bytes for agent in run.agents)
    figures = {
        "memory_mb_a_session": (target.memory() - memory) / workload.sessions / 1e6,
        "cpu_ms": fmean(run.costs),
        "cpu_ns_a_request_byte": 1e6 * sum(run.costs) / request_bytes,
    }
    if target.store_pids:
        figures["redis_mb_a_session"] = (stack.stored_bytes() - stored) / workload.sessions / 1e6
        seconds, tokens = zip(*await stack.collect(run), strict=True)
        figures |= {"finalize_ms": 1000 * median(seconds), "tokens": fmean(tokens)}
        figures["memory_bytes_a_token"] = 1e6 * figures["memory_mb_a_session"] / fmean(tokens)
    return figures


async def memory(stack, targets):
    """Memory, stored bytes and finalize time of `swe`; ours also at ten times the size."""
    swe = WORKLOADS["swe"]
    shapes = {
        "": swe,
        ", 160 sessions": replace(swe, sessions=160),
        ", 500 turns": replace(swe, sessions=2, turns=500),
    }
    figures = {}
    for label, workload in shapes.items():
        target = await stack.gateway(targets[0].name + label)
        figures[target.name] = await footprint(stack, target, workload)
    return figures | {target.name: await footprint(stack, target, swe) for target in targets[2:]}


async def experts(stack, targets):
    """`memory`, with routed experts. More sessions show whether a replica keeps those."""
    figures = {}
    with TemporaryDirectory() as folder:
        MIXTURE.folder(Path(folder), like=MODEL)
        for sessions in (2, 16):
            target = await stack.gateway(f"{sessions} sessions", folder=folder)
            target.options = {"record": ["routed_experts"]}
            workload = replace(WORKLOADS["swe"], sessions=sessions)
            found = figures[target.name] = await footprint(stack, target, workload)
            found["raw_mb_a_session"] = (found["tokens"] - 1) * MIXTURE.layers * MIXTURE.per_token / 1e6
            found["redis_over_raw"] = found["redis_mb_a_session"] / found["raw_mb_a_session"]
    return figures


async def cold(stack, targets):
    """Turn 50 on a replica that has never seen the session."""
    ours, other = targets[0], await stack.gateway("cold replica")
    await rounds(stack, replace(WORKLOADS["swe"], turns=2), [other], 0)
    run = Run(
        stack.http,
        WORKLOADS["swe"],
        replace(ours, urls=ours.urls * 49 + other.urls, pids=ours.pids + other.pids),
    )
    await run.begin()
    for number in range(50):
        await run.turn(number)
    await stack.collect(run)
    return {other.name: {"cpu_ms": run.costs[-1]}}


async def hostile(stack, targets):
    """The latency of small turns while one session sends 30 MB bodies, four at a time, in four shapes."""
    ours = targets[0]
    await stack.plan(workload := replace(WORKLOADS["short"], sessions=1))
    [run] = await run_side_by_side(stack.http, workload, [ours])
    url = ours.urls[0].format(session=run.agents[0].session) + "/chat/completions"
    text = (source_text() * 10)[:28_000_000]
    shapes = {
        "one message": {"messages": [{"role": "user", "content": text}]},
        "many messages": {
            "messages": [{"role": "user", "content": text[n : n + 1500]} for n in range(0, len(text), 1500)]
        },
        "a prefill": {
            "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}],
            "continue_final_message": True,
        },
        "a tool schema": {
            "messages": [{"role": "user", "content": "Hi"}],
            "tools": [
                {"type": "function", "function": {"name": "f", "parameters": {"enum": [[]] * 10_000_000}}}
            ],
        },
    }

    async def send(body):
        for _ in range(2):
            async with stack.http.post(url, data=io.BytesIO(body), headers=JSON) as response:
                assert response.status == 400, await response.text()

    figures = {}
    for shape, request in shapes.items():
        body, waits, began = msgspec.json.encode(request), [], time.perf_counter()
        attack = asyncio.gather(*(send(body) for _ in range(4)))
        while not attack.done():
            [run] = await run_side_by_side(stack.http, workload, [ours])
            waits += run.agents[0].latencies
        await attack
        figures[shape] = {
            "body_mb": len(body) / 1e6,
            "slowest_turn_ms": 1000 * max(waits),
            "seconds": time.perf_counter() - began,
        }
    return figures


MEASURES = {
    measure.__name__.replace("_stream", "-stream"): measure
    for measure in (
        swe_stream,
        swe,
        short,
        stream,
        cumulative,
        latency,
        first_token,
        memory,
        experts,
        screenshots,
        templated,
        forks,
        cold,
        game,
        waiting,
        sub_agents,
        shortfall,
        listing,
        hostile,
        asynchronous,
    )
}
