"""What a request may not ask of Redis."""

import asyncio

import pytest

from tests.gateway.agents import talk
from tools.support.gateway import user

HI = [user("Hi.")]
COUNT = {"model": "policy", "messages": HI}


@pytest.mark.parametrize("cache_bytes", [0, 2**30], ids=["cold", "cached"])
async def test_a_wrong_key_neither_reads_a_session_nor_renews_it(start_gateway, own_redis, cache_bytes):
    async with start_gateway(redis=own_redis.url, admin_key="admin", cache_bytes=cache_bytes) as gateway:
        session = await gateway.session(metadata={"notes": "x" * 200_000})
        await talk(session, HI, "One.")
        key, wrong = f"rollout-gateway:session:{session.session_id}", session.api_key + "0"
        with own_redis.client() as client:
            client.expire(key, 100)
            before = client.info("stats")["total_net_output_bytes"]
            for root in (session.path, ""):
                for route in ("chat/completions", "messages/count_tokens"):
                    assert (
                        await gateway.request("POST", f"{root}/v1/{route}", COUNT, key=wrong)
                    ).status == 401
            assert client.info("stats")["total_net_output_bytes"] - before < 200_000
            assert client.ttl(key) <= 100
            assert (await session.post("messages/count_tokens", COUNT)).status == 200
            assert client.ttl(key) > 100


async def test_a_count_withdraws_an_incident_only_where_there_is_one(start_gateway, own_redis):
    async with (
        start_gateway(redis=own_redis.url, max_requests=1) as full,
        start_gateway(redis=own_redis.url, engine=full.engine) as other,
    ):
        quiet, refused = await other.session(), await other.session()
        full.say("One.", hold=(hold := asyncio.Event()))
        busy = asyncio.create_task((await full.session()).chat(HI))
        await full.engine.asked()
        assert (await refused.on(full).post("messages/count_tokens", COUNT)).status == 429
        hold.set()
        await busy
        with own_redis.client() as client:
            for session in (quiet, refused):
                assert (await session.post("messages/count_tokens", COUNT)).status == 200
                assert (await other.request("GET", f"{session.path}/v1/models")).status == 200
                assert (await session.finalize())["incidents"] == {}
                assert ("cmdstat_hdel" in client.info("commandstats")) == (session is refused)
