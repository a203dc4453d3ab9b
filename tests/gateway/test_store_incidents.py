"""Redis is full, away, stalled or behind, and the session still tells."""

import asyncio

import pytest

from tests.gateway.agents import talk
from tools.support.gateway import trained_ids, user
from tools.support.link import Link
from tools.support.redis_server import RedisServer

HI = [user("Hi.")]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("gateway_service.runtime.watch.POLL_SECONDS", 0.05)
    monkeypatch.setattr("gateway_service.runtime.watch.GRACE_SECONDS", 1)
    monkeypatch.setattr("gateway_service.stores.redis.COMMIT_PATIENCE_SECONDS", 0.1)


async def test_a_full_redis_takes_the_incident(start_gateway, own_redis):
    async with start_gateway(redis=own_redis.url) as gateway:
        session = await gateway.session()
        history = [*await talk(session, HI, "One."), user("More.")]
        with own_redis.client() as client:
            client.config_set("maxmemory", 1)
        gateway.say("Lost.")
        assert "Redis is full" in (await session.ask(history)).error["message"]
        assert (await session.finalize())["incidents"] == {"store": 1}


async def test_what_failed_while_redis_was_away_is_written_when_it_is_back(start_gateway, own_redis):
    async with (
        start_gateway(redis=own_redis.url, admin_key="admin") as gateway,
        start_gateway(redis=own_redis.url, admin_key="admin", engine=gateway.engine) as other,
    ):
        gave_up, retried, stranger = [await other.session(agents={"policy": {}}) for _ in range(3)]
        await talk(gave_up, HI, "A reply that the agent asks for again.")
        own_redis.kill()
        stranger.api_key = "wrong"
        for session in (gave_up, retried, stranger):
            assert (await session.on(gateway).ask(HI)).status == 503
        own_redis.start()
        await talk(gave_up, [user("A title?")], "Title.")
        await talk(retried, HI, "One.")
        answers = await asyncio.gather(*(session.finalize() for session in (gave_up, retried, stranger)))
        assert [answer["incidents"] for answer in answers] == [{"store": 1}, {}, {}]


@pytest.mark.parametrize("asks_again", [True, False])
async def test_a_reply_whose_commit_stalled_until_the_agent_left(
    start_gateway, redis_url, monkeypatch, asks_again
):
    monkeypatch.setattr("gateway_service.runtime.watch.STALL_SECONDS", 0.3)
    async with (
        Link(int(redis_url.rpartition(":")[2])) as link,
        start_gateway(redis=f"redis://127.0.0.1:{link.port}") as slow,
        start_gateway(redis=redis_url, engine=slow.engine) as other,
    ):
        session = await other.session()
        history = [*await talk(session.on(slow), HI, "One."), user("More.")]
        link.stall_at = b"Unheard."
        slow.say("Unheard.")
        asking = asyncio.create_task(session.on(slow).ask(history))
        await link.stalled.wait()
        await asyncio.sleep(0.4)
        asking.cancel()
        while not await slow.metric("gateway_hang_ups_total"):
            await asyncio.sleep(0.05)
        if asks_again:
            await talk(session, history, "Heard.")
        link.resume()
        while (await session.summary())["turns"] < 2 + asks_again:
            await asyncio.sleep(0.01)
        if asks_again:
            # Before the stalled replica has said that its reply was not heard.
            early = (await other.request("GET", f"{session.path}/rows")).json["trajectories"][0]
            assert early["messages"][-1]["content"] == "Heard."

        answer = await session.on(slow).finalize()
        rows = [(row.kind, other.decode(trained_ids(row))) for row in await session.rows()]
        if asks_again:
            assert rows == [("main", "One.<|im_end|>Heard.<|im_end|>"), ("superseded", "Unheard.<|im_end|>")]
        assert answer["incidents"] == ({} if asks_again else {"store": 1})


@pytest.mark.parametrize("witness", ["the replica that finalizes", "another replica", "final_turn"])
async def test_a_failover_that_loses_the_last_turn_is_an_incident(start_gateway, witness, monkeypatch):
    monkeypatch.setattr("gateway_service.runtime.traces.MAX_SESSIONS", 0)
    with RedisServer(repl_diskless_sync_delay=0) as primary, RedisServer() as follower:
        async with (
            Link(primary.port) as address,
            start_gateway(redis=(url := f"redis://127.0.0.1:{address.port}"), cache_bytes=0) as forgetful,
            start_gateway(redis=url, engine=forgetful.engine) as gateway,
        ):
            serving = forgetful if witness == "final_turn" else gateway
            session, whole = await serving.session(), await serving.session()
            history = [*await talk(session, HI, "One."), user("More.")]
            await talk(whole, HI, "One.")
            with follower.client() as client:
                client.replicaof("127.0.0.1", primary.port)
                while client.info("replication")["master_link_status"] != "up":
                    await asyncio.sleep(0.02)
                client.replicaof("NO", "ONE")
            serving.say("The answer.")
            answer_id = (await session.ask(history)).json["id"]
            address.target_port = follower.port
            address.cut()

            finalizing = gateway if witness == "the replica that finalizes" else forgetful
            query = f"?final_turn={answer_id}" * (witness == "final_turn")
            answer = (await finalizing.request("POST", f"{session.path}/finalize{query}")).json
            assert (answer["trajectories"][0]["num_turns"], answer["incidents"]) == (1, {"store": 1})
            # Another session's id is a mistake, and no sign of a loss.
            mistaken = await finalizing.request("POST", f"{whole.path}/finalize?final_turn={answer_id}")
            assert mistaken.json["incidents"] == {}


async def test_a_reply_that_never_arrived_does_not_cost_the_agent_a_turn(start_gateway, redis_url):
    async with (
        Link(int(redis_url.rpartition(":")[2])) as link,
        start_gateway(redis=f"redis://127.0.0.1:{link.port}") as gateway,
    ):
        session = await gateway.session(max_turns=2)
        link.stall_at = b"Unheard."
        gateway.say("Unheard.")
        asking = asyncio.create_task(session.ask(HI))
        await link.stalled.wait()
        asking.cancel()
        while not await gateway.metric("gateway_hang_ups_total"):
            await asyncio.sleep(0.05)
        link.resume()
        history = await talk(session, HI, "Heard.")
        assert (await session.ask([*history, user("More.")])).status == 400
        assert (await session.finalize())["incidents"] == {"max_turns": 1, "store": 1}
