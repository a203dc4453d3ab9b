"""A workload's runs on some targets, and what they cost a turn."""

from dataclasses import replace
from statistics import fmean, median

from benchmarks.load import run_side_by_side


async def rounds(stack, workload, targets, count, **plan):
    """A warm-up that does not count, then `count` runs. Gives each target's runs."""
    await stack.plan(workload, incremental=plan.get("incremental", True))
    results = [await run_side_by_side(stack.http, replace(workload, turns=2), targets)]
    await stack.plan(workload, **plan)
    for number in range(1, count + 1):
        results.append(await run_side_by_side(stack.http, workload, targets, number * workload.sessions))
    for run in (run for runs in results for run in runs if run.target.store_pids):
        await stack.collect(run)
    return {target.name: [runs[index] for runs in results[1:]] for index, target in enumerate(targets)}


def cost_by_turn(runs):
    by_turn = [median(costs) for costs in zip(*(run.costs for run in runs), strict=True)]
    store = median(fmean(run.store_costs) for run in runs)
    return {"cpu_ms": fmean(by_turn), "redis_cpu_ms": store, "cpu_ms_by_turn": by_turn}
