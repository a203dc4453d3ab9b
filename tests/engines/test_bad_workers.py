"""Workers that pass their probes and fail their requests, or that are not what they were."""

import asyncio
from contextlib import AsyncExitStack, aclosing

import pytest
from aiohttp import web

from gateway_service.engines import health, worker
from gateway_service.engines import pool as pool_module
from gateway_service.engines.pool import EnginePool
from gateway_service.errors import EngineFault, InvalidRequest, Unavailable
from tests.engines.contract import streamed_and_whole
from tests.engines.support import generation, join, sample, until
from tools.support.gateway import start_gateway, trained_ids, user
from tools.support.link import Link
from tools.support.scripted_engine import Scripted, ScriptedEngine, json_response

GOOD = [5, 6, 2]


class Worker(ScriptedEngine):
    """`info` is laid over /model_info. With `proxy_status`, a proxy answers for a dead worker."""

    def __init__(self, reply=None, **options):
        super().__init__(script=lambda body: self.reply, **options)
        self.reply, self.info, self.proxy_status, self.keep_rests = reply or Scripted(GOOD), {}, None, False

    @web.middleware
    async def _guard(self, request, handler):
        return web.Response(status=self.proxy_status) if self.proxy_status else await handler(request)

    async def _model_info(self, request):
        info = {"model_path": "/models/base", "tokenizer_path": "/models/base", "architectures": ["Qwen3"]}
        return json_response(info | {"weight_version": self.version} | self.info)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(pool_module, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(health, "FIRST_REST_SECONDS", 0.02)
    monkeypatch.setattr(worker, "HAND_OVER_SECONDS", 0.05)


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:
        yield stack.enter_async_context


async def pool_of(start, *engines, **options):
    pool = await start(EnginePool([engine.url for engine in engines], **options))
    await pool.verify("text", [5])
    return pool


def states(pool):
    return [one.state for one in pool.workers()]


def nan():
    return Scripted([2], broken="nan")


async def test_no_session_fails_beside_a_worker_with_nan_weights(start):
    bad, *good = [await start(Worker(nan())) for _ in range(4)]
    gateway = await start(
        start_gateway("smollm2", engine=bad, engines=tuple(one.url for one in (bad, *good)))
    )
    hello = gateway.encode("Hello<|im_end|>")
    for one in good:
        one.reply = Scripted(hello, delay=0.01)

    async def episode(number):
        session = await gateway.session()
        assert (await session.ask([user("Hi.")], stream=bool(number % 2))).status == 200
        return [trained_ids(row) for row in await session.rows()]

    assert await asyncio.gather(*map(episode, range(80))) == [[hello]] * 80
    listed = (await gateway.request("GET", "/engines")).json["engines"]
    assert [(one["state"], one["healthy"]) for one in listed] == [("failing", False)] + [("ready", True)] * 3
    assert "NaN" in listed[0]["problem"]
    assert await gateway.metric("gateway_healthy_engines") == 3
    assert await gateway.metric("gateway_engine_failures_total") == len(bad.log)
    assert (await gateway.request("GET", "/readyz")).status == 200


@pytest.mark.parametrize("proxy_status", [None, 500, 502, 503])
async def test_no_request_fails_beside_two_dead_workers_behind_forwarded_ports(start, proxy_status):
    engines = [await start(Worker()) for _ in range(4)]
    links = [await start(Link(engine.port)) for engine in engines]
    pool = await start(EnginePool([f"http://127.0.0.1:{link.port}" for link in links]))
    await pool.describe()
    for engine in engines[:2]:
        engine.proxy_status = proxy_status
        if proxy_status is None:
            await engine.stop()
    replies = await asyncio.gather(*(sample(pool, stream=bool(number % 2)) for number in range(80)))
    assert [reply.ids for reply in replies] == [GOOD] * 80
    await until(lambda: [one.healthy for one in pool.workers()] == [False, False, True, True])


async def test_a_failing_worker_rests_and_comes_back_by_a_request_that_succeeds(start, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(health, "monotonic", lambda: now[0])
    bad, good = await start(Worker(nan())), await start(Worker())
    pool = await pool_of(start, bad, good)

    async def tried_after(seconds):
        now[0] += seconds
        before = len(bad.log)
        assert [(await sample(pool)).ids for _ in range(8)] == [GOOD] * 8
        return len(bad.log) - before

    assert [await tried_after(seconds) for seconds in (0, 0.9, 0.2, 1.9, 0.2)] == [3, 0, 1, 0, 1]
    bad.reply = good.reply
    assert await pool.ready()
    assert (await tried_after(1), states(pool)) == (0, ["failing", "ready"])
    assert (await tried_after(4), states(pool)) == (4, ["ready", "ready"])


async def test_a_pool_that_only_fails_is_not_ready_until_it_is_mended(start, quick):
    engine = await start(Worker(nan()))
    pool = await pool_of(start, engine)
    for _ in range(3):
        with pytest.raises(EngineFault, match="NaN"):
            await sample(pool)
    async with asyncio.timeout(60):
        while len(engine.log) < 5:
            assert not await pool.ready()
        engine.reply = Scripted(GOOD)
        while not await pool.ready():
            await asyncio.sleep(0.01)


async def test_a_worker_that_is_busy_slow_or_paused_stays_in(start, quick):
    busy, slow = await start(Worker(Scripted([2], status=503))), await start(Worker())
    pool = await pool_of(start, busy, slow)
    slow.reply = Scripted(GOOD, delay=0.05)
    await asyncio.gather(*(sample(pool, worker=busy.url) for _ in range(5)))
    slow.pause()
    await until(lambda: states(pool) == ["ready", "paused"])
    assert all(one.healthy for one in pool.workers())


@streamed_and_whole
@pytest.mark.parametrize(
    ("reply", "state"),
    [
        (Scripted([2], status=400, message="Out of range float values are not JSON compliant"), "failing"),
        (Scripted([2], status=400, message="Started with the wrong flags."), "failing"),
        (Scripted([2], abort_after=0), "ready"),
    ],
    ids=["vLLM's NaN", "refuses all", "aborts all"],
)
async def test_no_request_fails_beside_a_worker_that_only_turns_them_away(start, reply, state, stream):
    bad, good = await start(Worker(reply)), await start(Worker())
    pool = await pool_of(start, bad, good)
    replies = await asyncio.gather(*(sample(pool, worker=bad.url, stream=stream) for _ in range(4)))
    assert ([one.ids for one in replies], states(pool)) == ([GOOD] * 4, [state, "ready"])


@pytest.mark.parametrize(
    ("reply", "error"), [(nan(), EngineFault), (Scripted([2], status=400, message="No."), InvalidRequest)]
)
async def test_a_request_that_fails_anywhere_is_tried_on_four_workers(start, reply, error):
    engines = [await start(Worker(reply)) for _ in range(6)]
    with pytest.raises(error):
        await sample(await pool_of(start, *engines))
    assert sum(len(engine.log) for engine in engines) == 4


async def test_a_bad_request_stays_the_agents_fault_while_a_worker_is_down(start):
    dead, alive = await start(Worker()), await start(Worker(Scripted([2], status=400, message="No.")))
    pool = await pool_of(start, dead, alive)
    await dead.stop()
    with pytest.raises(InvalidRequest, match="No"):
        await sample(pool)


def setting(**values):
    return lambda meta: meta.update(values)


CONTRADICTIONS = {
    "the id 1000": (Scripted([1000, 2]), None),
    "more than the 3 tokens": (Scripted([5, 5, 5, 2], per_event=4), None),
    "a prompt of 2 tokens": (Scripted([7, 2]), setting(prompt_tokens=2)),
    "another request": (Scripted([7, 2]), setting(id="0" * 32)),
    "counts": (Scripted([7, 2]), setting(completion_tokens=3)),
}


@streamed_and_whole
@pytest.mark.parametrize("cause", CONTRADICTIONS)
async def test_an_answer_that_contradicts_its_request_is_asked_of_another_worker(start, cause, stream):
    reply, damage = CONTRADICTIONS[cause]
    bad, good = await start(Worker(reply)), await start(Worker())
    bad.damage, bad.budget_of = damage or bad.damage, lambda exchange: 100
    options = {"stream": stream, "max_tokens": 3, "embedding_size": 1000, "worker": bad.url}
    with pytest.raises(EngineFault, match=cause):
        await sample(await pool_of(start, bad), **options)
    answer = await sample(await pool_of(start, bad, good), **options)
    assert (answer.ids, answer.logprobs, good.log[0].prompt) == (GOOD, good.log[0].logprobs, [1, 3, 4])


async def test_no_more_tokens_count_as_cached_than_the_prompt_has(start):
    engine = await start(Worker())
    engine.damage = setting(cached_tokens=99)
    assert (await sample(await pool_of(start, engine))).finish.cached_tokens == 3


async def test_an_id_beyond_the_models_embeddings_is_not_stored(start):
    gateway = await start(start_gateway("smollm2"))
    session = await gateway.session()
    gateway.engine.say([5, 2**20, *gateway.encode("<|im_end|>")])
    assert (await session.ask([user("Hi.")])).error["code"] == "engine_fault"
    assert await session.rows() == []


@pytest.mark.parametrize("is_sound", [True, False])
async def test_a_stream_that_has_begun_goes_on_only_from_sound_tokens(start, is_sound):
    hold = asyncio.Event()
    bad = await start(Worker(Scripted([7, 2], hold=hold, hold_after=1, broken="nan" if is_sound else None)))
    pool = await pool_of(start, bad, await start(Worker()))
    async with aclosing(pool.generate(generation(stream=True, worker=bad.url))) as stream:
        first = await anext(stream)
        hold.set()
        if is_sound:
            assert join([first, *[chunk async for chunk in stream]]).ids == [7, *GOOD]
        else:
            bad.damage = setting(prompt_tokens=1)
            with pytest.raises(EngineFault):
                await anext(stream)


def at(path, **more):
    return {"model_path": path, "tokenizer_path": path} | more


@pytest.mark.parametrize(
    ("info", "state"),
    [
        (at("/models/base"), "ready"),
        (at("/checkpoints/step-1"), "ready"),
        (at("/checkpoints/step-2"), "ready"),
        (at("/elsewhere/step-2", weight_version="step-2"), "ready"),
        ({"model_path": "/elsewhere/latest", "weight_version": "2"}, "ready"),
        (at("/models/larger"), "unfit"),
        (at("/models/larger", weight_version="0"), "unfit"),
        ({"model_path": "Qwen/Qwen3-32B"}, "unfit"),
        (at("/models/base", architectures=["Qwen3Moe"]), "unfit"),
    ],
)
async def test_a_worker_that_restarts_must_have_the_same_base_model(start, quick, info, state):
    engine = await start(Worker())
    pool = await pool_of(start, engine)
    engine.info = {"model_path": "/checkpoints/step-1"}
    assert await pool.ready()
    engine.proxy_status = 502
    await until(lambda: states(pool) == ["down"])
    engine.info, engine.proxy_status = info, None
    await until(lambda: states(pool) == [state])
    if state == "unfit":
        engine.version = "pushed"
        with pytest.raises(Unavailable, match="another model"):
            await sample(pool)
        engine.info = {}
    assert (await sample(pool)).ids == GOOD


@pytest.mark.parametrize(
    ("change", "cause"), [({"tokenize": lambda text: [9]}, "tokenizer"), ({"info": at("/b")}, "model")]
)
async def test_a_worker_that_is_replaced_with_no_outage_is_noticed(start, quick, change, cause):
    engine = await start(Worker(tokenize=lambda text: [5]))
    pool = await pool_of(start, engine)
    vars(engine).update(change)
    await until(lambda: states(pool) == ["unfit"])
    assert f"another {cause}" in pool.workers()[0].problem


@streamed_and_whole
async def test_a_reply_leaves_a_removed_worker_once_another_is_ready(start, quick, stream):
    asleep, other = await start(Worker(Scripted(GOOD, hold=asyncio.Event()))), await start(Worker())
    asleep.say([8, 9], abort_after=1)
    listed = [asleep.url]

    async def added():
        return listed

    pool = await pool_of(start, added=added)
    reply = asyncio.create_task(sample(pool, stream=stream))
    await asleep.asked(2)
    listed.clear()
    await asyncio.sleep(0.15)
    assert not asleep.log[1].hung_up
    listed.append(other.url)
    assert ((await reply).ids, other.log[0].prompt) == ([8, *GOOD], [1, 3, 4, 8])
