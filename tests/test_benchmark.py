"""The benchmark runs, and a fast wrong answer fails it."""

from dataclasses import replace

import pytest

from benchmarks.asynchronous import MODEL, SLOTS, Shape, SlottedEngine, Trainer
from benchmarks.load import run_side_by_side
from benchmarks.stack import check_row, start_stack
from benchmarks.workloads import WORKLOADS
from client_sdk import GatewayClient
from client_sdk.records import Session


async def test_each_workload_runs_and_its_rows_are_checked():
    async with start_stack() as stack:
        targets = [await stack.gateway(), await stack.relay()]
        for workload in WORKLOADS.values():
            await stack.plan(workload := replace(workload, sessions=2, turns=3, reply_tokens=40))
            ours, _ = await run_side_by_side(stack.http, workload, targets)
            agent = ours.agents.pop()
            assert len(await stack.collect(ours)) == 1

        async with GatewayClient(targets[0].create_url.removesuffix("/sessions")) as gateway:
            [row] = await gateway.finalize(Session(agent.session, "", "", ""))
        row.response_ids[row.turns[0].end] += 1
        with pytest.raises(AssertionError, match="the engine saw other ids"):
            check_row(row, agent)


async def test_the_asynchronous_measure_sees_the_engines_work(start_gateway):
    shape = Shape(groups_a_step=2, steps=3, warm_up_steps=1, seconds_a_token=1e-5)
    async with SlottedEngine(shape.seconds_a_token) as engine, start_gateway(MODEL, engine=engine) as gateway:
        trainer = Trainer(gateway.url, engine, shape, seconds=0)
        figures = await trainer.figures(trainer.with_buffer(max_staleness=0))
    assert (figures["max_staleness"], figures["groups_run_again"]) == (0, 0)
    assert figures["long_percent"] == figures["long_percent_of_source"]
    assert figures["engine_busy_percent"] > 0

    engine.spans = [(0, 3)] * (SLOTS // 2) + [(5, 6)]
    assert engine.busy_share(2, 4) == 0.25
