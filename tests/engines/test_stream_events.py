"""Streams have fewer events than tokens, and are as exact as with one event for each."""

import asyncio
import json
from contextlib import aclosing

import pytest

from gateway_service.engines import exchange
from tests.engines.scripted_sglang import SETUPS, OlderSglang, ScriptedSglang
from tests.engines.scripted_vllm import ScriptedVllm
from tests.engines.support import generation, join, pool_of, sample, spans, until
from tools.support.gateway import trained_ids, user
from tools.support.scripted_engine import ScriptedEngine, logprob_of

IDS = [*range(10, 49), 2]
TEXT = " ".join(["word"] * 80)


@pytest.fixture
def endless_batches(monkeypatch):
    """What a test then gets did not wait for a batch's time to pass."""
    monkeypatch.setattr(exchange, "SECONDS_A_TOKEN", 600)
    monkeypatch.setattr(exchange, "LONGEST_BATCH_SECONDS", 600)


def gathering(engine):
    engine.gathers = True
    return engine


def streaming(pool, **options):
    return aclosing(pool.generate(generation(stream=True, stream_interval=8, **options)))


@pytest.mark.parametrize("setup", SETUPS)
async def test_only_an_sglang_that_tells_each_tokens_weights_is_asked_to_gather(setup):
    async with pool_of(engine := SETUPS[setup]()) as pool:
        await sample(pool, stream=True, stream_interval=8)
    assert engine.log[-1].sampling.get("stream_interval") == (8 if setup.startswith("1.0") else None)


@pytest.mark.parametrize("make", [ScriptedSglang, ScriptedVllm])
@pytest.mark.parametrize("options", [{"stream_interval": 1}, {"stream": False}, {"json_schema": {}}], ids=str)
async def test_what_must_not_be_gathered_names_no_interval(make, options):
    async with pool_of(engine := make()) as pool:
        engine.say(IDS)
        await sample(pool, **{"stream": True, "stream_interval": 8} | options)
    assert "stream_interval" not in engine.log[-1].sampling


@pytest.mark.parametrize("incremental", [True, False])
async def test_single_tokens_are_read_together_but_the_first_and_the_last(incremental, endless_batches):
    async with pool_of(engine := OlderSglang(incremental=incremental)) as pool:
        engine.say(IDS[:9], delay=0.002, hold=(hold := asyncio.Event()), hold_after=1)
        async with streaming(pool) as stream:
            first = await anext(stream)
            hold.set()
            chunks = [first, *[chunk async for chunk in stream]]
    assert [chunk.tokens.ids for chunk in chunks] == [IDS[:1], IDS[1:9]]


async def test_a_batch_is_passed_on_while_the_engine_is_silent():
    async with pool_of(engine := OlderSglang()) as pool:
        engine.say(IDS, delay=0.002, hold=asyncio.Event(), hold_after=4)
        async with streaming(pool) as stream, asyncio.timeout(60):
            ids = []
            while len(ids) < 4:
                ids += (await anext(stream)).tokens.ids
    assert ids == IDS[:4]


async def test_a_hang_up_reaches_the_engine_in_the_middle_of_a_batch(endless_batches):
    async with pool_of(engine := OlderSglang()) as pool:
        engine.say(IDS, delay=0.002, hold=asyncio.Event(), hold_after=4)
        request = asyncio.create_task(sample(pool, stream=True, stream_interval=8))
        await until(lambda: engine.log and len(engine.log[-1].ids) == 4)
        request.cancel()
        await until(lambda: engine.log[-1].hung_up)


@pytest.mark.parametrize("fault", ["abort_after", "die_after"])
async def test_a_batch_keeps_the_tokens_that_came_before_a_fault(fault, endless_batches):
    async with pool_of(engine := OlderSglang()) as pool:
        engine.say(IDS[:9], delay=0.002, **{fault: 5})
        reply = await sample(pool, stream=True, stream_interval=8)
    assert (reply.ids, reply.finish.resumed_tokens) == (IDS[:9], 5)
    assert reply.logprobs == [logprob_of(at, token) for at, token in enumerate(IDS[:9], 3)]


async def sample_over_an_update(engine, **script):
    """The weights change in place after 12 tokens."""
    async with pool_of(gathering(engine)) as pool:
        engine.say(IDS, hold=(hold := asyncio.Event()), hold_after=12, **script)
        async with streaming(pool) as stream:
            first = await anext(stream)
            await until(lambda: len(engine.log[-1].ids) == 12)
            engine.update_version("new", abort=False)
            hold.set()
            reply = join([first, *[chunk async for chunk in stream]])
    assert reply.ids == IDS
    return spans(reply)


async def test_weights_that_change_inside_an_event_are_told_apart():
    assert await sample_over_an_update(ScriptedSglang()) == [("default", 0, 12), ("new", 12, 40)]


async def test_so_they_are_where_only_each_events_label_tells():
    engine = OlderSglang()
    engine.damage = lambda meta: meta.pop("weight_versions")
    assert await sample_over_an_update(engine) == [("default", 0, 12), ("new", 12, 40)]


async def test_after_a_crash_the_event_in_which_they_changed_has_no_version():
    assert await sample_over_an_update(ScriptedSglang(), die_after=25) == [("default", 0, 9), ("new", 17, 40)]


@pytest.mark.parametrize(("settings", "events"), [({}, 3), ({"stream_interval": 1}, 81)])
async def test_an_agent_gets_the_same_turn_in_fewer_events(start_gateway, settings, events):
    async with gathering(ScriptedEngine()) as engine, start_gateway(engine=engine, **settings) as gateway:
        ids, session = gateway.say(TEXT), await gateway.session()
        lines = (await session.ask([user("Hi.")], stream=True)).body.splitlines()
        [row] = await session.rows()
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith(b"data: {")]
    assert "".join(delta.get("content", "") for delta in deltas) == TEXT
    assert (trained_ids(row), engine.log[-1].events) == (ids, events)
