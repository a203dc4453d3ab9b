"""Agents that leave, and engines and stores that fail."""

import asyncio
import shutil

import pytest

from tests.gateway.agents import TOOLS, call_text, talk
from tests.support.ledger import assert_exact_and_once
from tools.support.gateway import trained_ids, user


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_stops_the_engine_and_stores_nothing(gateway, session, stream):
    gateway.say("One two three.", hold=asyncio.Event(), hold_after=2)
    asking = asyncio.create_task(session.ask([user("Hi.")], stream=stream))
    exchange = await gateway.engine.asked()
    asking.cancel()
    await asyncio.wait_for(exchange.ended.wait(), 30)
    assert exchange.hung_up
    assert await session.rows() == []


async def test_closing_a_session_stops_its_generation(start_gateway):
    async with start_gateway(keep_alive_seconds=0.05) as gateway:
        session = await gateway.session()
        gateway.say("One two three.", hold=asyncio.Event())
        asking = asyncio.create_task(session.ask([user("Hi.")]))
        exchange = await gateway.engine.asked()
        await gateway.request("POST", f"{session.path}/abort")
        assert (await asking).status == 410
        await asyncio.wait_for(exchange.ended.wait(), 30)
        assert exchange.hung_up


async def test_a_turn_that_ends_after_finalize_changes_nothing(gateway, session):
    gateway.say("Late.", hold=(hold := asyncio.Event()))
    asking = asyncio.create_task(session.ask([user("Hi.")]))
    await gateway.engine.asked()
    assert await session.rows() == []
    hold.set()
    assert (await asking).status == 410
    assert await session.rows() == []


async def test_keep_alives_hold_a_stream_open_over_a_slow_tool_call(start_gateway):
    async with start_gateway(keep_alive_seconds=0.02) as gateway:
        session = await gateway.session()
        ids = gateway.say(call_text(path="a"), hold=(hold := asyncio.Event()), hold_after=5)
        chunks = await session.openai.chat.completions.create(
            model="policy", messages=[user("Edit.")], tools=TOOLS, stream=True
        )
        deltas = []
        async for chunk in chunks:
            deltas.append(chunk.choices[0].delta)
            if len(deltas) == 4:
                hold.set()
        assert sum(bool(delta.tool_calls) for delta in deltas[4:]) == 1
        assert trained_ids((await session.rows())[0]) == ids


async def test_a_failure_after_the_status_goes_into_the_stream(gateway, session):
    gateway.say("One two three.", broken="nan", delay=0.01)
    response = await session.ask([user("Hi.")], stream=True)
    assert b"engine_fault" in response.body
    assert b'"finish_reason":"stop"' not in response.body
    assert await session.rows() == []


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engine_that_is_down_gives_503_and_is_used_again_when_back(gateway, session, stream):
    await gateway.engine.stop()
    response = await session.ask([user("Hi.")], stream=stream)
    assert (response.status, response.headers["retry-after"]) == (503, "1")
    assert (await gateway.request("GET", "/readyz")).status == 503
    await gateway.engine.start()
    await talk(session, [user("Hi.")], "One.")
    assert len(await session.rows()) == 1


async def test_redis_down_gives_503_and_the_row_goes_on_when_it_is_back(start_gateway, own_redis):
    async with start_gateway(redis=own_redis.url) as gateway:
        session = await gateway.session()
        history = [*await talk(session, [user("Hi.")], "One."), user("More.")]
        own_redis.kill()
        for response in (
            await session.ask(history),
            await gateway.request("POST", "/sessions"),
            await gateway.request("GET", "/readyz"),
        ):
            assert (response.status, response.headers["retry-after"]) == (503, "10")
        own_redis.start()
        await talk(session, history, "Two.")
        assert [row.num_turns for row in await session.rows()] == [2]


async def test_a_finished_generation_outwaits_a_redis_restart(start_gateway, own_redis):
    async with start_gateway(redis=own_redis.url) as gateway:
        session = await gateway.session()
        ids = gateway.say("One.", hold=(hold := asyncio.Event()))
        asking = asyncio.create_task(session.chat([user("Hi.")]))
        exchange = await gateway.engine.asked()
        own_redis.kill()
        hold.set()
        await exchange.ended.wait()
        await asyncio.sleep(0.3)
        assert not asking.done()
        own_redis.start()
        await asking
        assert [trained_ids(row) for row in await session.rows()] == [ids]


async def test_a_replica_notices_that_redis_came_back_with_an_older_log(start_gateway, own_redis, tmp_path):
    async with (
        start_gateway(redis=own_redis.url) as gateway,
        start_gateway(redis=own_redis.url, engine=gateway.engine) as other,
    ):
        session = await gateway.session()
        history = await talk(session, [user("Hi.")], "One.")
        shutil.copytree(own_redis.folder, tmp_path / "backup")
        history = await talk(session, [*history, user("More.")], "Forgotten.")
        own_redis.kill()
        shutil.copytree(tmp_path / "backup", own_redis.folder, dirs_exist_ok=True)
        own_redis.start()
        # The log gets its old length back, so a count of entries would not show the loss.
        await talk(session.on(other), [user("Title?")], "A title.")

        await talk(session, [*history, user("Last.")], "Three.")
        assert "Forgotten." in gateway.decode(gateway.engine.log[-1].prompt)
        del gateway.engine.log[1]
        assert_exact_and_once(await session.rows(), gateway.engine.log)


async def test_a_turn_whose_parent_redis_lost_is_not_stored(start_gateway, own_redis, tmp_path):
    async with start_gateway(redis=own_redis.url) as gateway:
        session = await gateway.session()
        shutil.copytree(own_redis.folder, tmp_path / "backup")
        history = [*await talk(session, [user("Hi.")], "Forgotten."), user("More.")]
        gateway.say("Orphan.", hold=(hold := asyncio.Event()))
        asking = asyncio.create_task(session.ask(history))
        await gateway.engine.asked(2)
        own_redis.kill()
        shutil.copytree(tmp_path / "backup", own_redis.folder, dirs_exist_ok=True)
        own_redis.start()
        hold.set()
        assert (await asking).status == 503

        await talk(session, history, "Two.")
        assert_exact_and_once(await session.rows(), gateway.engine.log[2:])


async def test_a_full_redis_refuses_new_sessions_before_turns(start_gateway, own_redis):
    async with start_gateway(redis=own_redis.url) as gateway:
        session = await gateway.session()
        with own_redis.client() as client:
            client.setrange("ballast", 20_000_000, "x")
            used = client.info("memory")["used_memory"]
            client.config_set("maxmemory", int(used * 1.15))
            assert "Redis is full" in (await gateway.request("POST", "/sessions")).error["message"]
            await talk(session, [user("Hi.")], "One.")

            client.config_set("maxmemory", used // 2)
            assert len(await session.rows()) == 1
            assert (await gateway.request("DELETE", session.path)).status == 204
            assert client.keys() == [b"ballast"]


async def test_a_session_does_not_expire_during_a_generation(gateway):
    session = await gateway.session(ttl_seconds=2)
    ids = gateway.say("One two three.", delay=0.6)
    await session.chat([user("Hi.")])
    assert [trained_ids(row) for row in await session.rows()] == [ids]
