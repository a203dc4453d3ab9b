"""The benchmark runs, and a fast wrong answer fails it."""

from dataclasses import replace

import pytest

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
