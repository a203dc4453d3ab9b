"""Which weights may sample for a session that expects some."""

import asyncio
import time

import pytest

from gateway_service.engines.pool import EnginePool
from gateway_service.errors import FallenBack, Unlabelled
from tests.engines.contract import streamed_and_whole
from tests.engines.scripted_vllm import ScriptedVllm
from tests.engines.support import pool_of, sample, spans
from tools.support.scripted_engine import ScriptedEngine

REPLY = [5, 6, 7, 2]
KINDS = {"sglang": ScriptedEngine, "router": lambda **options: ScriptedEngine(router=True, **options)}
KINDS |= {
    "vllm": ScriptedVllm,
    "vllm with no route": lambda **options: ScriptedVllm(dev_mode=False, **options),
}


def scripted(kind="sglang", version="default"):
    engine = KINDS[kind](script=lambda body: REPLY)
    engine.version = version
    return engine


async def versions(pool, expected, **options):
    reply = await sample(pool, weight_version=expected, **{"session_began": time.time()} | options)
    assert reply.ids == REPLY
    return [version for version, *_ in spans(reply)]


async def push(engine, pool, *labels):
    for label in labels:
        engine.update_version(label)
        await pool.latest_weights()


async def restart(engine, pool, label):
    await engine.stop()
    await pool.latest_weights()
    engine.version = label
    await engine.start()


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("9", "10"),
        ("step-9", "step-10"),
        ("run7_step009.ckpt", "run7_step010.ckpt"),
        ("epoch1-step90", "epoch2-step0"),
        ("zebra", "apple"),
        ("f3a9c1", "0b77de"),
        ("step-5", "final"),
        ("9" * 256, "1" * 255),
        ("step-٩", "step-٢"),
    ],
    ids=lambda label: label[:20],
)
async def test_later_weights_do_and_earlier_ones_do_not(earlier, later):
    async with pool_of(engine := scripted()) as pool:
        await push(engine, pool, earlier)
        engine.update_version(later)
        assert await versions(pool, earlier) == await versions(pool, later) == [later]
        for fallen in (earlier, "default", "base"):
            await restart(engine, pool, fallen)
            asked = len(engine.log)
            with pytest.raises(
                FallenBack, match=f"has the weights '{fallen}', but a session expects '{later}'"
            ):
                await versions(pool, later)
            assert len(engine.log) == asked
        engine.update_version(later)
        assert await versions(pool, earlier) == await versions(pool, later) == [later]


@streamed_and_whole
@pytest.mark.parametrize("kind", KINDS)
async def test_a_restart_that_no_probe_saw_gives_no_reply(kind, stream):
    async with pool_of(engine := scripted(kind, "step-1")) as pool:
        assert await versions(pool, "step-1", stream=stream) == ["step-1"]
        engine.version = "default"
        with pytest.raises(FallenBack):
            await versions(pool, "step-1", stream=stream)
        [worker] = pool.workers()
        assert (worker.state, worker.weight_version) == ("ready", "default")
        assert "'default'" in worker.problem
        assert "'step-1'" in worker.problem
        engine.update_version("step-2")
        assert await versions(pool, "step-1", stream=stream) == ["step-2"]
        assert pool.workers()[0].problem is None


async def test_a_restart_that_no_probe_saw_is_no_push_of_the_label_that_the_worker_came_up_with():
    async with pool_of(engine := scripted(version="base")) as pool:
        await push(engine, pool, "step-1")
        engine.version = "base"
        with pytest.raises(FallenBack):
            await versions(pool, "step-1")


async def test_after_a_long_silence_only_a_new_label_is_a_push(monkeypatch):
    async with pool_of(engine := scripted()) as pool:
        await push(engine, pool, "apple", "pear")
        monkeypatch.setattr("gateway_service.engines.weights.UNSEEN_SECONDS", 0)
        engine.version = "apple"
        with pytest.raises(FallenBack):
            await versions(pool, "pear")
        engine.version = "plum"
        assert await versions(pool, "pear") == ["plum"]


@streamed_and_whole
async def test_another_worker_takes_the_turns_of_one_that_fell_back(stream):
    async with (
        scripted(version="step-1") as fallen,
        scripted(version="step-1") as other,
        EnginePool([fallen.url, other.url]) as pool,
    ):
        await pool.describe()
        fallen.version = "default"
        for _ in range(4):
            assert await versions(pool, "step-1", stream=stream, worker=fallen.url) == ["step-1"]
        assert await versions(pool, None, worker=fallen.url) == ["default"]
        assert (len(fallen.log), len(other.log)) == (2, 4)
        assert await pool.latest_weights() == "step-1"


async def test_sessions_that_start_just_after_a_push_are_spread_and_ask_for_the_label_together():
    class Counting(ScriptedEngine):
        questions = 0

        async def _model_info(self, request):
            self.questions += 1
            return await super()._model_info(request)

    first, second = (Counting(script=lambda body: REPLY) for _ in range(2))
    async with first, second, EnginePool([first.url, second.url]) as pool:
        await pool.describe()
        for engine in (first, second):
            engine.version, engine.questions = "step-1", 0
        await asyncio.gather(*(versions(pool, "step-1") for _ in range(40)))
    assert (len(first.log), len(second.log)) == (20, 20)
    assert max(first.questions, second.questions) < 5


@streamed_and_whole
@pytest.mark.parametrize("abort", [True, False])
@pytest.mark.parametrize(("old", "new"), [("default", "1"), ("step-1", "step-2"), ("base", "tuned")])
async def test_a_reply_may_span_an_update(old, new, abort, stream):
    async with pool_of(engine := scripted(version=old)) as pool:
        engine.say(REPLY, hold=(hold := asyncio.Event()), hold_after=2)
        reply = asyncio.create_task(versions(pool, old, stream=stream))
        exchange = await engine.asked()
        while not exchange.ids or (stream and exchange.events < 2):
            await asyncio.sleep(0.001)
        engine.update_version(new, abort)
        hold.set()
        assert await reply == [old, new]


async def test_the_first_weights_do_for_a_new_run_but_not_for_a_session_from_before_a_push():
    async with pool_of(engine := scripted()) as pool:
        began = time.time()
        await push(engine, pool, "step-1")
        await restart(engine, pool, "default")
        assert await versions(pool, "default") == await versions(pool, None) == ["default"]
        with pytest.raises(FallenBack):
            await versions(pool, "default", session_began=began)


async def test_a_new_run_may_use_the_labels_of_the_last_in_any_order():
    async with pool_of(engine := scripted()) as pool:
        await push(engine, pool, "warm", "cold", "1", "2", "3", "cold", "warm")
        assert await versions(pool, "cold") == ["warm"]
        await push(engine, pool, "1")
        assert await versions(pool, "warm") == await versions(pool, "1") == ["1"]


async def test_new_weights_that_were_pushed_right_after_a_restart_count_once_a_session_expects_them():
    async with pool_of(engine := scripted()) as pool:
        await push(engine, pool, "apple")
        await restart(engine, pool, "pear")
        with pytest.raises(FallenBack):
            await versions(pool, "apple")
        assert await versions(pool, "pear") == await versions(pool, "apple") == ["pear"]


async def test_a_label_that_no_worker_ever_had_is_not_met_by_any_other():
    async with pool_of(engine := scripted()) as pool:
        await push(engine, pool, "step-1")
        for typo in ("stpe-1", "1"):
            with pytest.raises(FallenBack, match=f"expects '{typo}'"):
                await versions(pool, typo)
            assert f"expects '{typo}'" in pool.workers()[0].problem


async def test_an_engine_that_labels_nothing_is_refused_only_where_weights_are_expected():
    async with pool_of(ScriptedVllm(release=30, dev_mode=False, script=lambda body: REPLY)) as pool:
        assert await versions(pool, None) == await versions(pool, "default") == []
        assert await pool.latest_weights() is None
        with pytest.raises(Unlabelled):
            await versions(pool, "step-1")


async def test_one_that_labels_only_itself_is_asked_after_each_reply():
    async with pool_of(engine := ScriptedVllm(release=30, script=lambda body: REPLY)) as pool:
        await push(engine, pool, "step-1")
        assert await versions(pool, "step-1") == []
        engine.version = "default"
        with pytest.raises(FallenBack):
            await versions(pool, "step-1")


async def test_the_label_of_a_dead_worker_counts_only_while_no_other_is_up():
    async with scripted(version="50") as dead, scripted() as alive, EnginePool([dead.url, alive.url]) as pool:
        assert await pool.latest_weights() == "50"
        await dead.stop()
        assert await pool.latest_weights() == "default"
        await alive.stop()
        assert await pool.latest_weights() == "50"


async def test_an_adapter_is_sampled_under_the_lower_count_of_another_trainer_but_not_after_a_restart():
    engine = ScriptedEngine(script=lambda body: REPLY, server_info={"enable_lora": True})
    async with pool_of(engine) as pool:
        await push(engine, pool, "49", "50")
        engine.update_version("3")
        assert await versions(pool, "50", adapter="solver") == ["3"]
        for fallen in ("49", "default"):
            await restart(engine, pool, fallen)
            with pytest.raises(FallenBack):
                await versions(pool, "50", adapter="solver")
