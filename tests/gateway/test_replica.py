"""A replica's copies save work, within their bound, and never change a result."""

import asyncio
from functools import partial
from itertools import pairwise

from gateway_service.runtime.replica import SessionCache
from gateway_service.stores.redis import open_redis
from tests.gateway.agents import talk
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import user
from tools.support.scripted_engine import ScriptedEngine


async def test_copies_stay_within_their_bytes_and_go_when_idle(gateway, redis_url):
    sessions = [await gateway.session() for _ in range(10)]
    for session in sessions:
        await talk(session, [user("word " * 2000)], "One.")
    async with open_redis(redis_url) as store:
        cache = SessionCache(store, 100_000, idle_seconds=1)
        opened = partial(cache.open, admit=lambda *_: None)
        for session in sessions:
            await opened(session.session_id)
        assert 0 < cache.bytes <= 100_000
        assert sessions[0].session_id not in cache.ids()
        async with asyncio.timeout(30):
            while cache.bytes:
                await asyncio.sleep(0.05)

        roomy = SessionCache(store, 2**20)
        assert len({await roomy.open(sessions[0].session_id, lambda *_: None) for _ in range(2)}) == 1


async def test_a_replica_that_keeps_no_copy_gives_the_same_prompts(start_gateway, redis_url):
    prompts = []
    for cache_bytes in (0, 2**20):
        async with start_gateway(redis=redis_url, cache_bytes=cache_bytes) as gateway:
            session = await gateway.session()
            await talk(session, [user("Hi.")], "One.", "Two.", "Three.")
            assert_exact_and_once(await session.rows(), gateway.engine.log)
            prompts.append([exchange.prompt for exchange in gateway.engine.log])
    assert prompts[0] == prompts[1]


async def test_turn_fifty_stores_no_more_than_turn_two(start_gateway, own_redis):
    async with start_gateway(redis=own_redis.url) as gateway:
        session, history, received = await gateway.session(), [], []
        with own_redis.client() as client:
            for number in range(10, 60):
                history = await talk(session, [*history, user(f"Output {number}. " * 100)], "Go on.")
                stats = client.info("stats")
                received.append(stats["total_net_input_bytes"])
    # Polls and receipts go by the clock and add to any turn, so the cheapest of ten is a turn's own cost.
    costs = [after - before for before, after in pairwise(received)]
    assert min(costs[-10:]) <= 1.02 * min(costs[:10])


async def test_workers_added_at_run_time_reach_every_replica(start_gateway, own_redis):
    async with (
        ScriptedEngine(4096) as engine,
        start_gateway(redis=own_redis.url, engine=engine, engines=()) as first,
        start_gateway(redis=own_redis.url, engine=engine, engines=()) as second,
    ):
        session = (await first.session()).on(second)
        assert (await session.ask([user("Hi.")])).status == 503
        assert (await first.request("POST", "/engines", {"url": "nonsense"})).status == 400
        added = await first.request("POST", "/engines", {"url": f"{engine.url}/"})
        assert [worker["url"] for worker in added.json["engines"]] == [engine.url]
        engine.script = lambda _: first.encode("One.<|im_end|>")
        await asyncio.gather(*(session.chat([user("Hi.")]) for _ in range(4)))
        [worker] = (await second.request("GET", "/engines")).json["engines"]
        assert worker["weight_version"] == "default"
        assert await second.metric("gateway_healthy_engines") == 1

        await first.request("DELETE", f"/engines?url={engine.url}")
        assert (await second.request("GET", "/engines")).json == {"engines": []}


async def test_a_session_stays_on_its_worker_whichever_replica_serves_it(start_gateway, redis_url):
    async with ScriptedEngine() as a, ScriptedEngine() as b:
        options = {"redis": redis_url, "engine": a, "engines": (a.url, b.url)}
        async with start_gateway(**options) as first, start_gateway(**options) as second:
            a.script = b.script = lambda _: first.encode("Yes.<|im_end|>")
            session, history = await first.session(), []
            for replica in (first, second) * 4:
                history.append(user("More?"))
                history.append(await session.on(replica).chat(history))
            assert sorted([len(a.log), len(b.log)]) == [0, 8]
