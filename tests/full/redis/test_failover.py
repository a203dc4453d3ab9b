"""Redis changes its primary on purpose."""

import asyncio
from contextlib import ExitStack

from tests.full.redis.test_topologies import cluster_nodes, wait_for_cluster
from tests.gateway.agents import talk
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import user
from tools.support.link import Link
from tools.support.processes import free_port
from tools.support.redis_server import RedisServer


async def until(client, **wanted):
    async with asyncio.timeout(60):
        while not wanted.items() <= client.info("replication").items():
            await asyncio.sleep(0.01)


async def test_the_first_request_after_a_planned_failover_is_served(start_gateway):
    with (
        RedisServer(repl_diskless_sync="no") as primary,
        RedisServer(repl_diskless_sync="no") as follower,
        primary.client() as old,
        follower.client() as new,
    ):
        new.replicaof("127.0.0.1", primary.port)
        async with (
            Link(primary.port) as address,
            start_gateway(redis=f"redis://127.0.0.1:{address.port}") as gateway,
        ):
            session, *others = await asyncio.gather(*(gateway.session() for _ in range(9)))
            history = [*await talk(session, [user("Hi.")], "One."), user("More.")]
            # So that several connections are open.
            await asyncio.gather(*(gateway.request("GET", "/readyz") for _ in others))
            await until(new, master_link_status="up")
            old.execute_command("FAILOVER")
            await until(old, role="slave", master_failover_state="no-failover")
            assert (await gateway.request("GET", "/readyz")).status == 503

            # As with a name in DNS, the connections that are open stay where they are.
            address.target_port = follower.port
            await talk(session, history, "Two.")
            deleted = await asyncio.gather(*(gateway.request("DELETE", other.path) for other in others))
            assert {answer.status for answer in deleted} == {204}
            assert (await gateway.request("GET", "/readyz")).status == 200
            assert (await session.finalize())["incidents"] == {}
            assert_exact_and_once(await session.rows(), gateway.engine.log)


async def test_a_cluster_is_ready_again_after_one_shard_fails_over(start_gateway):
    with ExitStack() as stack:
        nodes, url = cluster_nodes(stack)
        password = nodes[1].options["requirepass"]
        follower = RedisServer(
            cluster_enabled="yes", cluster_port=free_port(), requirepass=password, masterauth=password
        )
        new, old = (stack.enter_context(node.client()) for node in (stack.enter_context(follower), nodes[1]))
        old.config_set("repl-diskless-sync", "no")
        new.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, nodes[1].options["cluster_port"])
        wait_for_cluster([follower])
        new.execute_command("CLUSTER", "REPLICATE", old.execute_command("CLUSTER", "MYID"))
        await until(new, master_link_status="up")
        # A shard votes only for a follower that it has heard of.
        for node in nodes:
            with node.client() as client:
                while "slave" not in str(client.execute_command("CLUSTER", "NODES")):
                    await asyncio.sleep(0.05)
        async with start_gateway("smollm2", redis=url) as gateway:
            sessions = [await gateway.session(session_id=f"s{number}") for number in range(12)]
            histories = [await talk(session, [user("Hi.")], "One.") for session in sessions]
            new.execute_command("CLUSTER", "FAILOVER")
            await until(old, role="slave")
            assert new.dbsize() > 0
            # With no request of an agent to show the way.
            async with asyncio.timeout(30):
                while (await gateway.request("GET", "/readyz")).status != 200:
                    await asyncio.sleep(0.1)
            for session, history in zip(sessions, histories, strict=True):
                await talk(session, [*history, user("More.")], "Two.")
                assert [row.num_turns for row in await session.rows()] == [2]
