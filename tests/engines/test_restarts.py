"""Requests that find no worker, and wait for one."""

import asyncio
from contextlib import aclosing

import pytest

from gateway_service.engines import waiting
from gateway_service.engines.pool import EnginePool
from gateway_service.engines.waiting import WaitingRoom
from gateway_service.errors import FallenBack, GatewayError, Unavailable
from tests.engines.contract import streamed_and_whole
from tests.engines.support import generation, join, sample, until
from tools.support.link import Link
from tools.support.scripted_engine import Scripted, ScriptedEngine

REPLY = [5, 6, 7, 2]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(waiting, "POLL_SECONDS", 0.002)
    monkeypatch.setattr("gateway_service.engines.pool.POLL_SECONDS", 0.02)
    monkeypatch.setattr("gateway_service.engines.failover.MAX_PAUSE_SECONDS", 0.01)


@pytest.fixture
async def only():
    async with ScriptedEngine(script=lambda body: REPLY) as engine:
        yield engine


def patient(*urls, seconds=60, places=100, **options):
    pool = EnginePool(urls, room=WaitingRoom(seconds, places), **options)
    pool.waiting = 0
    pool.room.on_change = lambda count: setattr(pool, "waiting", count)
    return pool


@streamed_and_whole
async def test_a_reply_that_a_crash_cut_is_finished_after_the_restart(only, stream):
    only.say(REPLY, hold=asyncio.Event(), hold_after=2)
    async with patient(only.url) as pool:
        reply = asyncio.create_task(sample(pool, stream=stream, turn_id="cut"))
        await until(lambda: only.log and only.log[0].ids)
        await asyncio.sleep(0.02)
        await only.stop()
        await until(lambda: pool.waiting)
        assert pool.holds_up("cut")
        only.say(REPLY[2:] if stream else REPLY)
        await only.start()
        assert ((await reply).ids, (await reply).finish.waited, pool.waiting) == (REPLY, True, 0)
        assert not (await sample(pool)).finish.waited


async def test_the_wait_ends_with_the_cause_that_holds_by_then(only):
    async with patient(only.url, seconds=0.2) as pool:
        await pool.describe()
        await only.stop()
        reply = asyncio.create_task(sample(pool))
        await until(lambda: pool.waiting)
        only.model = "another/model"
        await only.start()
        with pytest.raises(Unavailable, match="now has another model"):
            await reply
    assert not only.log


async def test_the_queue_is_bounded_and_a_request_that_leaves_frees_its_place(only):
    async with patient(only.url, places=2) as pool:
        await only.stop()
        leaving, staying = (asyncio.create_task(sample(pool)) for _ in range(2))
        await until(lambda: pool.waiting == 2)
        with pytest.raises(Unavailable, match="queue of 2 is full"):
            await sample(pool)
        leaving.cancel()
        await until(lambda: pool.waiting == 1)
        late = asyncio.create_task(sample(pool))
        await until(lambda: pool.waiting == 2)
        await only.start()
        assert [(await one).ids for one in (staying, late)] == [REPLY, REPLY]
    assert len(only.log) == 2


async def test_a_worker_that_is_added_meanwhile_ends_the_wait(only):
    added = []

    async def read_added():
        return added

    async with patient(added=read_added) as pool:
        reply = asyncio.create_task(sample(pool))
        await until(lambda: pool.waiting)
        added.append(only.url)
        assert (await reply).ids == REPLY


async def test_a_port_that_stays_open_with_nothing_behind_it_is_waited_for(only):
    async with Link(only.port) as link, patient(f"http://127.0.0.1:{link.port}") as pool:
        await pool.describe()
        await only.stop()
        reply = asyncio.create_task(sample(pool))
        await until(lambda: pool.waiting)
        await only.start()
        assert (await reply).ids == REPLY


async def test_a_worker_that_refuses_requests_as_it_shuts_down_is_waited_for(only):
    def shutting_down(body):
        only.pause("in_place")
        asyncio.get_running_loop().call_soon(setattr, only, "problem_with", lambda exchange: "Shutting down")
        return Scripted([], status=503)

    refusal = only.refusal
    only.script, only.refusal = shutting_down, lambda status, *rest: refusal(503, *rest)
    async with patient(only.url) as pool:
        reply = asyncio.create_task(sample(pool))
        await until(lambda: pool.waiting)
        del only.problem_with
        only.script = lambda body: REPLY
        only.resume()
        assert (await reply).ids == REPLY


async def test_a_bad_worker_beside_the_one_that_restarts_does_not_end_the_wait(only):
    bad = ScriptedEngine(script=lambda body: Scripted([5], broken="nan"))
    async with bad, patient(only.url, bad.url) as pool:
        while pool.workers()[1].state != "failing":
            await sample(pool, worker=bad.url)
        await only.stop()
        reply = asyncio.create_task(sample(pool))
        await until(lambda: pool.waiting)
        await only.start()
        assert (await reply).ids == REPLY


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Scripted([], status=400, message="No."), "refused the request"),
        (Scripted([], status=503), "too busy|cannot be reached"),
        (Scripted([5], broken="nan"), "NaN"),
    ],
    ids=["refused", "full", "nan"],
)
async def test_what_a_running_worker_refuses_does_not_wait_for_one_that_is_down(only, answer, cause):
    async with ScriptedEngine() as gone, patient(gone.url, only.url, places=0) as pool:
        await pool.describe()
        await gone.stop()
        only.script = lambda body: answer
        with pytest.raises(GatewayError, match=cause):
            await sample(pool)


@pytest.mark.parametrize(
    "answer",
    [Scripted([], status=503), Scripted([], status=400, message="LoRA adapters are not loaded: policy")],
    ids=["full", "no adapter"],
)
async def test_a_turn_that_waited_goes_on_waiting_for_room_and_for_its_adapter(only, answer):
    hold = asyncio.Event()
    only.queue.extend([answer] * 4 + [Scripted(REPLY, hold=hold)])
    async with patient(only.url) as pool:
        await only.stop()
        reply = asyncio.create_task(sample(pool, turn_id="late"))
        await until(lambda: pool.waiting)
        await only.start()
        await until(lambda: reply.done() or not only.queue)
        # Its episode may run out of time before the reply is stored with its note.
        assert pool.holds_up("late")
        hold.set()
        assert (await reply).ids == REPLY


async def test_replies_that_are_thrown_away_count_towards_the_wait():
    router = ScriptedEngine(router=True, script=lambda body: Scripted(REPLY, delay=0.015))
    async with router, patient(router.url, seconds=0.05) as pool:
        with pytest.raises(FallenBack):
            await sample(pool, weight_version="step-1")
    assert [exchange.ids for exchange in router.log].count(REPLY) == 2


async def test_a_request_that_crashes_the_engine_does_not_do_so_for_ever(only):
    only.script = lambda body: Scripted(REPLY, hold=asyncio.Event())
    async with patient(only.url) as pool:
        reply = asyncio.create_task(sample(pool))
        for crash in range(1, 5):
            await only.asked(crash)
            await only.stop()
            await until(lambda: pool.waiting or reply.done())
            await only.start()
        with pytest.raises(Unavailable):
            await reply
    assert len(only.log) == 4


async def test_a_stream_goes_on_only_once_the_weights_are_back(only):
    only.version = "step-1"
    only.say(REPLY, hold=asyncio.Event(), hold_after=2)
    asked = generation(stream=True, weight_version="default")
    async with patient(only.url) as pool, aclosing(pool.generate(asked)) as stream:
        chunks = [await anext(stream)]
        while sum(len(chunk.tokens) for chunk in chunks) < 2:
            chunks.append(await anext(stream))
        await only.stop()
        rest = asyncio.ensure_future(anext(stream))
        only.version = "default"
        await only.start()
        await until(lambda: pool.waiting and pool.workers()[0].weight_version == "default")
        only.say(REPLY[2:])
        only.update_version("step-1")
        reply = join([*chunks, await rest, *[chunk async for chunk in stream]])
    assert (reply.ids, [span.version for span in reply.finish.weight_versions]) == (REPLY, ["step-1"])
    assert len(only.log) == 2
