"""Many workers: start-up, choice, health, and changes at run time."""

import asyncio
from contextlib import AsyncExitStack, suppress

import pytest
from aiohttp import web
from structlog.testing import capture_logs

from gateway_service.engines import pool as pool_module
from gateway_service.engines.base import EngineInfo
from gateway_service.engines.pool import EnginePool
from gateway_service.errors import InvalidRequest, StartupError, Unavailable
from tests.engines.scripted_vllm import ScriptedVllm
from tests.engines.support import sample, until
from tools.support.scripted_engine import Scripted, ScriptedEngine


class FreezingEngine(ScriptedEngine):
    """While frozen, it takes connections and answers nothing."""

    def __init__(self):
        super().__init__(script=lambda body: [2])
        self.thawed = asyncio.Event()
        self.thawed.set()

    @web.middleware
    async def _guard(self, request, handler):
        await self.thawed.wait()
        return await handler(request)


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(pool_module, "POLL_SECONDS", 0.02)


@pytest.fixture
async def engines():
    async with AsyncExitStack() as stack:
        made = [ScriptedEngine(length, script=lambda body: [2]) for length in (4096, 1024, 2048)]
        yield [await stack.enter_async_context(engine) for engine in made]


def urls(engines):
    return [engine.url for engine in engines]


def states(pool):
    return [worker.state for worker in pool.workers()]


async def worker_of(pool, **options):
    return (await sample(pool, **options)).finish.worker


async def test_new_sessions_go_to_the_least_loaded_worker_and_stay(engines):
    hold = asyncio.Event()
    engines[0].script = lambda body: Scripted([2], hold=hold)
    async with EnginePool(urls(engines)) as pool:
        assert await pool.describe() == EngineInfo(model="scripted", context_length=1024)
        held = [asyncio.create_task(worker_of(pool, worker=engines[0].url)) for _ in range(2)]
        await engines[0].asked(2)
        assert [worker.in_flight for worker in pool.workers()] == [2, 0, 0]
        assert [await worker_of(pool) for _ in range(4)] == urls(engines[1:]) * 2
        hold.set()
        assert await asyncio.gather(*held) == [engines[0].url] * 2


async def test_a_session_moves_when_its_worker_dies_and_the_worker_comes_back(engines):
    first, second = engines[:2]
    async with EnginePool([first.url, second.url]) as pool:
        await pool.describe()
        await first.stop()
        assert await worker_of(pool, worker=first.url) == second.url
        assert [worker.healthy for worker in pool.workers()] == [False, True]
        first.context_length = 512
        await first.start()
        await until(lambda: states(pool) == ["ready", "ready"])
        assert (await worker_of(pool), pool.context_length) == (first.url, 512)


async def test_with_every_worker_down_requests_fail_and_then_recover(engine, pool):
    await engine.stop()
    assert not await pool.ready()
    with pytest.raises(Unavailable, match=r"^The engine cannot be reached\.$"):
        await sample(pool)
    await engine.start()
    engine.say([2])
    assert (await sample(pool)).ids == [2]
    assert await pool.ready()


async def test_a_paused_worker_keeps_its_sessions_and_gets_no_new_ones(engines):
    paused, other = engines[:2]
    async with EnginePool([paused.url, other.url]) as pool:
        paused.pause("in_place")
        await until(lambda: states(pool) == ["paused", "ready"])
        assert [await worker_of(pool), await worker_of(pool)] == [other.url] * 2
        waiting = asyncio.create_task(worker_of(pool, worker=paused.url))
        await paused.asked()
        paused.resume()
        assert await waiting == paused.url


async def test_a_session_leaves_a_worker_that_stays_paused(engines):
    paused, other = engines[:2]
    async with EnginePool([paused.url, other.url], wait_seconds=1) as pool:
        await pool.describe()
        paused.pause("in_place")
        with pytest.raises(Unavailable):
            await sample(pool, worker=paused.url)
        assert await worker_of(pool, worker=paused.url) == other.url


async def test_a_worker_whose_ready_route_sticks_after_a_pause_recovers():
    class Stuck(ScriptedEngine):
        stuck = True

        async def _ready(self, request):
            self.stuck &= request.path != "/health"
            return web.Response(status=503 if self.stuck else 200)

    async with Stuck() as engine, EnginePool([engine.url]) as pool:
        await until(lambda: not engine.stuck and states(pool) == ["ready"])


async def test_an_engine_that_answers_nothing_for_a_while_is_waited_for(monkeypatch):
    monkeypatch.setattr("gateway_service.engines.worker.PROBE_SECONDS", 0.05)
    async with FreezingEngine() as engine, EnginePool([engine.url]) as pool:
        await pool.describe()
        engine.thawed.clear()
        await until(lambda: states(pool) == ["silent"])
        request = asyncio.create_task(sample(pool))
        assert await pool.ready()
        engine.thawed.set()
        assert (await request).ids == [2]


async def test_an_engine_that_answers_nothing_for_too_long_is_unavailable():
    async with FreezingEngine() as engine, EnginePool([engine.url], wait_seconds=0.2) as pool:
        await pool.describe()
        engine.thawed.clear()
        with pytest.raises(Unavailable, match="paused or silent"):
            await sample(pool)
        assert not pool.workers()[0].healthy


async def test_a_request_that_kills_workers_does_not_reach_them_all():
    async with AsyncExitStack() as stack:
        made = [ScriptedEngine(script=lambda body: Scripted([2], die_after=0)) for _ in range(6)]
        for engine in made:
            engine.keep_rests = False
            await stack.enter_async_context(engine)
        pool = await stack.enter_async_context(EnginePool(urls(made)))
        await pool.describe()
        with pytest.raises(Unavailable):
            await sample(pool)
    assert sum(len(engine.log) for engine in made) == 4


async def test_workers_come_and_go_at_run_time(engines):
    listed, hold = [], asyncio.Event()

    async def added():
        if listed == ["store is down"]:
            raise Unavailable("The store is down.")
        return listed

    async with EnginePool([], added=added) as pool:
        assert await pool.describe() == EngineInfo(model=None, context_length=None)
        with pytest.raises(Unavailable, match="add a worker"):
            await sample(pool)
        assert (await pool.admit(f"{engines[0].url}/")).context_length == 4096
        listed[:] = [engines[0].url]
        engines[0].say([2], hold=hold)
        running = asyncio.create_task(worker_of(pool))
        await engines[0].asked()

        listed[:] = ["store is down"]
        await pool.refresh()
        assert [worker.url for worker in pool.workers()] == [engines[0].url]

        listed[:] = [engines[1].url]
        await until(lambda: pool.context_length == 1024)
        assert await worker_of(pool, worker=engines[0].url) == engines[1].url
        hold.set()
        assert await running == engines[0].url


def vllm_without_the_route():
    engine = ScriptedVllm()
    engine.token_route = False
    return engine


class OtherServer(ScriptedEngine):
    def routes(self):
        return []


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ScriptedEngine(server_info={"allow_auto_truncate": True}), "--allow-auto-truncate"),
        (lambda: ScriptedEngine(api_key="theirs"), "--engine-api-key"),
        (lambda: ScriptedEngine(tokenize=lambda text: [9]), "another tokenizer"),
        (vllm_without_the_route, "--enable-scale-out"),
        (OtherServer, "does not answer as SGLang or vLLM"),
    ],
)
async def test_an_unfit_worker_is_refused_at_start_up_when_added_and_in_use(engine, make, cause):
    async with make() as unfit:
        async with EnginePool([engine.url]) as pool:
            await pool.verify("text", [5])
            with pytest.raises(InvalidRequest, match=cause):
                await pool.admit(unfit.url)
        async with EnginePool([unfit.url]) as pool:
            with pytest.raises(StartupError, match=f"^The engine at {unfit.url} .*{cause}.*$"):
                await pool.verify("text", [5])
            with pytest.raises(Unavailable, match=cause):
                await sample(pool)
    assert unfit.log == []


async def test_a_worker_that_comes_back_with_another_tokenizer_gets_no_ids():
    async with ScriptedEngine(tokenize=lambda text: [5]) as engine, EnginePool([engine.url]) as pool:
        await pool.verify("text", [5])
        await engine.stop()
        assert not await pool.ready()
        engine.tokenize = lambda text: [9]
        await engine.start()
        with pytest.raises(Unavailable, match="another tokenizer"):
            await sample(pool)
    assert engine.log == []


async def test_the_limit_behind_a_router_is_learnt_from_a_refusal():
    async with ScriptedEngine(777, router=True) as router, EnginePool([router.url]) as pool:
        assert await pool.describe() == EngineInfo(model="scripted", context_length=777)
        assert await pool.ready()
        router.problem_with, router.script = lambda exchange: None, lambda body: [5, 2]
        with pytest.raises(InvalidRequest, match="--allow-auto-truncate"):
            await pool.admit(router.url)


async def test_start_up_needs_one_worker_up(engines):
    await engines[0].stop()
    async with EnginePool(urls(engines)) as pool:
        assert (await pool.describe()).context_length == 1024
        with pytest.raises(Unavailable, match="cannot be reached"):
            await pool.admit(engines[0].url)
    async with EnginePool(urls(engines[:1])) as pool:
        with pytest.raises(StartupError, match=f"{engines[0].url} cannot be reached. Start it first"):
            await pool.describe()


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:1",
        "ftp://127.0.0.1",
        "http://",
        "http://127.0.0.1:99999",
        "http://a:secret@127.0.0.1:1",
    ],
)
async def test_a_bad_url_is_refused_without_being_repeated(pool, url):
    with pytest.raises(InvalidRequest, match="looks like http://host:30000"):
        await pool.admit(url)
    with pytest.raises(StartupError) as refused:
        EnginePool([url])
    assert "secret" not in str(refused.value)


async def test_the_key_reaches_the_engine_and_nothing_else():
    with capture_logs() as logs:
        async with (
            ScriptedEngine(api_key="secret") as engine,
            EnginePool([engine.url], api_key="secret") as pool,
        ):
            engine.say([2])
            shown = [await pool.describe(), await sample(pool)]
            await engine.stop()
            await pool.ready()
            shown.append(pool.workers())
    assert "secret" not in repr([shown, logs])


@pytest.mark.parametrize("status", [401, 408, 429, 500, 503])
async def test_a_worker_that_cannot_tokenize_now_is_asked_again(status):
    class Hesitant(ScriptedEngine):
        refusing = True

        async def _tokenize(self, request):
            return web.Response(status=status) if self.refusing else await super()._tokenize(request)

    async with (
        ScriptedEngine(tokenize=lambda _: [1, 2]) as right,
        Hesitant(tokenize=lambda _: [3], script=lambda _: [5, 2]) as wrong,
        EnginePool([right.url, wrong.url]) as pool,
    ):
        await pool.describe()
        with suppress(StartupError):
            await pool.verify("text", [1, 2])
        assert [worker.healthy for worker in pool.workers()] == [True, False]
        wrong.refusing = False
        await right.stop()
        with pytest.raises(Unavailable):
            await sample(pool)
        assert "another tokenizer" in pool.workers()[1].problem
        assert wrong.log == []
