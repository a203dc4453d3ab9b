"""The balancer tells a frozen replica from one that drains. Run it with tools/cluster/isolate."""

import asyncio

from tests.full.cluster.outages import crowd_on


async def test_the_turns_of_a_frozen_replica_move_and_those_of_a_draining_one_stay(tmp_path):
    async with crowd_on(tmp_path, 3) as crowd:
        frozen, draining, _ = crowd.cluster.replicas
        await crowd.hold_turns()
        status = asyncio.create_task(draining.terminate())
        await crowd.outlive(frozen.freeze, frozen.thaw)
        assert await status == 0
        await crowd.assert_only_replies_that_arrived_count(frozen)
