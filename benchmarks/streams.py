"""What streamed turns cost, from engines that gather tokens into events and from those that do not."""

from dataclasses import replace
from statistics import fmean, median

from benchmarks.load import Run, take_turns
from benchmarks.rounds import cost_by_turn, rounds
from benchmarks.workloads import WORKLOADS

# Slow enough that each token crosses the network alone, as it does from a real model.
SECONDS_A_TOKEN = 0.01


def streamed_cost(run):
    events = fmean(agent.text_events for agent in run.agents) / run.workload.turns
    return cost_by_turn([run]) | {"text_events_a_turn": events}


async def swe_stream(stack, targets):
    """CPU a streamed turn, beside our own turn that is not streamed."""
    workload, unstreamed = WORKLOADS["swe-stream"], await stack.gateway("not streamed")
    await rounds(stack, WORKLOADS["swe"], [unstreamed], 0)
    await rounds(stack, workload, targets, 0, delay=SECONDS_A_TOKEN)
    whole = Run(stack.http, WORKLOADS["swe"], unstreamed)
    streamed = [Run(stack.http, workload, target) for target in targets]
    for run in await take_turns([*streamed, whole]):
        if run.target.store_pids:
            await stack.collect(run)
    figures = {run.target.name: streamed_cost(run) for run in streamed}
    figures[unstreamed.name] = cost_by_turn([whole])
    ours = figures[targets[0].name]
    ours["over_not_streamed"] = ours["cpu_ms"] / figures[unstreamed.name]["cpu_ms"]
    return figures


async def cost_a_token(stack, targets, **plan):
    workload = WORKLOADS["stream"]
    results = await rounds(stack, workload, targets, 1, delay=SECONDS_A_TOKEN, **plan)
    tokens = len(workload.reply_ids())
    return {name: {"cpu_us_a_token": 1000 * fmean(run.costs) / tokens} for name, [run] in results.items()}


async def stream(stack, targets):
    """From an engine that sends only new tokens."""
    one_by_one = await stack.gateway("--stream-interval 1", flags=["--stream-interval", 1])
    others = await cost_a_token(stack, [*targets[1:], one_by_one])
    return await gathered_or_not(stack, targets[0], incremental=True) | others


async def cumulative(stack, targets):
    """From an engine that repeats the whole reply in each event."""
    return await gathered_or_not(stack, targets[0], incremental=False)


async def gathered_or_not(stack, target, incremental):
    gathered = await cost_a_token(stack, [target], incremental=incremental)
    alone = await cost_a_token(stack, [target], incremental=incremental, gathers=False)
    return gathered | {"an event a token": alone[target.name]}


async def first_token(stack, targets):
    """The wait for a stream's first text, less the engine's time for one token."""
    workload = replace(WORKLOADS["stream"], sessions=1, turns=20, reply_tokens=40)
    results = await rounds(stack, workload, targets, 1, delay=SECONDS_A_TOKEN)
    waits = {name: median(run.agents[0].first_token_latencies) for name, [run] in results.items()}
    return {name: {"first_token_ms": 1000 * (wait - SECONDS_A_TOKEN)} for name, wait in waits.items()}
