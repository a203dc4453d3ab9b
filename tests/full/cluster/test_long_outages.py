"""What takes the balancer's real timers minutes to show. `make test-outages` runs it."""

import asyncio

from tests.full.cluster.outages import crowd_on
from tools.support.gateway import user


async def test_the_turns_of_a_replica_that_is_cut_off_move(tmp_path):
    async with crowd_on(tmp_path, 2) as crowd:
        replica, _ = crowd.cluster.replicas
        await crowd.hold_turns()
        await crowd.outlive(replica.cut_off, replica.reconnect)
        await crowd.assert_only_replies_that_arrived_count(replica)


async def test_so_do_those_of_one_that_freezes_in_its_drain(tmp_path):
    async with crowd_on(tmp_path, 2) as crowd:
        replica, _ = crowd.cluster.replicas
        await crowd.hold_turns()
        status = asyncio.create_task(replica.terminate())
        await asyncio.sleep(8)
        await crowd.outlive(replica.freeze, replica.thaw)
        assert await status == 0
        await crowd.assert_only_replies_that_arrived_count()


async def test_a_drain_of_minutes_is_not_cut_whatever_dns_says(tmp_path):
    async with crowd_on(tmp_path, 2, "--workers", 2) as crowd:
        names, (replica, _) = crowd.cluster.names, crowd.cluster.replicas
        await crowd.hold_turns()
        status = asyncio.create_task(replica.terminate())
        del names.addresses[0]
        await asyncio.sleep(40)
        names.is_away = True
        await asyncio.sleep(45)
        names.is_away, names.addresses = False, []
        await asyncio.sleep(45)
        await crowd.add_latecomers(await crowd.sessions_of_one_turn())
        assert not status.done()
        await crowd.assert_no_turn_was_cut()
        assert await status == 0


async def test_replicas_that_all_stall_again_and_again_keep_their_turns(tmp_path):
    async with crowd_on(tmp_path, 2) as crowd:
        await crowd.hold_turns()
        for seconds in (15, 5, 5, 5, 5):
            sessions = await crowd.sessions_of_one_turn()
            for replica in crowd.cluster.replicas:
                replica.freeze()
            await asyncio.gather(crowd.add_latecomers(sessions), asyncio.sleep(seconds))
            for replica in crowd.cluster.replicas:
                replica.thaw()
        await crowd.assert_no_turn_was_cut()
        assert "is DOWN" not in crowd.cluster.balancer.log.read_text()


async def test_a_replica_at_its_limit_of_requests_keeps_its_turns(tmp_path):
    async with crowd_on(tmp_path, 1, "--max-requests", 4) as crowd:
        await crowd.hold_turns()
        refused = await crowd.gateway.session()
        for _ in range(25):
            assert (await refused.ask([user("Hi")])).status == 429
            await asyncio.sleep(1)
        await crowd.assert_no_turn_was_cut()


async def test_the_addresses_of_replicas_that_are_gone_leave_room_for_a_new_one(tmp_path):
    async with crowd_on(tmp_path, 1) as crowd:
        cluster = crowd.cluster
        cluster.names.addresses += [f"127.0.1.{number}" for number in range(1, 64)]
        await asyncio.sleep(5)
        cluster.names.addresses.clear()
        cluster.replicas[0].kill()
        await cluster.add_replica()
        async with asyncio.timeout(30):
            while (await crowd.gateway.request("GET", "/healthz")).status != 200:
                await asyncio.sleep(0.5)
