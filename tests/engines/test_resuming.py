"""Aborts, pauses and crashes in the middle of a generation."""

import asyncio
from contextlib import aclosing

import pytest

from gateway_service.engines.pool import EnginePool
from gateway_service.errors import Unavailable
from tests.engines.contract import streamed_and_whole
from tests.engines.support import generation, join, sample, spans, until
from tools.support.scripted_engine import Scripted, ScriptedEngine


@streamed_and_whole
async def test_an_abort_is_resumed_within_the_budget(engine, pool, stream):
    engine.say(range(10, 30), abort_after=4)
    reply = await sample(pool, [1, 3], max_tokens=10, stream=stream, cache_salt="salt")
    first, second = engine.log
    assert (second.prompt, second.sampling["max_new_tokens"]) == ([1, 3, 10, 11, 12, 13], 6)
    assert second.body["cache_salt"] == "salt"
    assert (reply.ids, reply.logprobs) == (list(range(10, 20)), first.logprobs + second.logprobs)
    assert (reply.finish.reason, reply.finish.resumed_tokens) == ("length", 4)


async def test_versions_are_shifted_and_joined_over_many_aborts(engine, pool):
    def next_part(body):
        engine.version = "abbc"[len(engine.log) - 1]
        return Scripted([5, 6, 2], abort_after=2 if len(engine.log) < 4 else None)

    engine.script, engine.keep_rests = next_part, False
    assert spans(await sample(pool)) == [("a", 0, 2), ("b", 2, 6), ("c", 6, 9)]


async def test_an_abort_on_the_last_token_is_not_sampled_past(engine, pool):
    engine.say([5, 2, 6], abort_after=2)
    reply = await sample(pool)
    assert (reply.ids, reply.finish.reason, len(engine.log)) == ([5, 2], "stop_token", 1)


@pytest.mark.parametrize(
    "options",
    [{"json_schema": {}}, {"stop": ("zz",)}, {"resume": False}],
    ids=["grammar", "stop strings that nobody watches", "opted out"],
)
async def test_what_cannot_be_resumed_is_unavailable(engine, pool, options):
    engine.say(b"abcd", abort_after=2)
    with pytest.raises(Unavailable):
        await sample(pool, **options)
    assert len(engine.log) == 1


async def test_a_grammar_that_has_not_begun_is_resumed(engine, pool):
    engine.say(b"abcd", abort_after=0)
    assert bytes((await sample(pool, json_schema={})).ids) == b"abcd"


async def test_an_abort_too_near_the_context_length_to_resume_ends_as_length():
    async with ScriptedEngine(20) as engine, EnginePool([engine.url]) as pool:
        engine.say([5] * 9, abort_after=3)
        reply = await sample(pool, [1] * 13, max_tokens=5)
    assert (reply.ids, reply.finish.reason) == ([5] * 3, "length")


async def test_endless_aborts_end(engine):
    engine.script, engine.keep_rests = lambda body: Scripted([2], abort_after=0), False
    async with EnginePool([engine.url], wait_seconds=0.2) as pool:
        with pytest.raises(Unavailable):
            await sample(pool, stream=True)
    assert len(engine.log) < 10


@streamed_and_whole
async def test_a_cut_connection_is_made_again(engine, pool, stream):
    engine.say([5, 6, 7, 2], die_after=2)
    engine.say([8, 2])
    reply = await sample(pool, stream=stream, resume=False)
    assert reply.ids == ([5, 6, 7, 2] if stream else [8, 2])
    assert spans(reply) == [("default", 0, len(reply.ids))]


async def test_a_stream_goes_on_at_another_worker_when_its_own_dies(engine):
    async with ScriptedEngine() as other, EnginePool([engine.url, other.url]) as pool:
        await pool.describe()
        engine.say([5, 6, 7], per_event=2, hold=asyncio.Event(), hold_after=2)
        other.say([8, 2])
        other.version = "other"
        async with aclosing(pool.generate(generation([1], stream=True, worker=engine.url))) as stream:
            first = await anext(stream)
            await engine.stop()
            reply = join([first, *[chunk async for chunk in stream]])
    assert (other.log[0].prompt, reply.ids, reply.finish.worker) == ([1, 5, 6], [5, 6, 8, 2], other.url)
    assert reply.logprobs == engine.log[0].logprobs + other.log[0].logprobs
    assert spans(reply) == [("default", 0, 2), ("other", 2, 4)]


async def test_closing_the_generator_hangs_up(engine, pool):
    engine.say([5, 2], hold=asyncio.Event(), hold_after=1)
    async with aclosing(pool.generate(generation(stream=True))) as stream:
        await anext(stream)
    await until(lambda: engine.log[0].hung_up)
    assert pool.workers()[0].in_flight == 0


@streamed_and_whole
async def test_a_paused_engine_is_waited_for_up_to_the_deadline(engine, stream):
    async with EnginePool([engine.url], wait_seconds=0.2) as pool:
        engine.pause("in_place")
        with pytest.raises(Unavailable, match="paused or silent"):
            await sample(pool, stream=stream)
        await until(lambda: all(asked.hung_up for asked in engine.log))


async def test_a_whole_reply_may_take_longer_than_the_deadline_on_a_ready_engine(engine):
    async with EnginePool([engine.url], wait_seconds=1) as pool:
        engine.say([5, 2], delay=0.8)
        assert (await sample(pool)).ids == [5, 2]
