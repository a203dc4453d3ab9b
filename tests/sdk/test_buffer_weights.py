"""A buffer keeps its episodes to the trainer's weights, whatever becomes of the engine."""

import asyncio
import json
from itertools import count
from threading import Event

import pytest
from aiohttp import web

from client_sdk import GatewayClient, TaskResult
from client_sdk.export import push_weights
from client_sdk.running import weights_watch
from tests.export.loading_engine import ADMIN_KEY, Worker
from tests.sdk.agents import REPLY, chat, solve, until
from tests.sdk.proxy import client_through

BEHIND = "The engines last had the weights {!r}, and episodes need {!r} or later ones"


@pytest.fixture
async def gateway(start_gateway):
    """Its own, since a gateway remembers pushes. Turns wait there for their weights."""
    async with (
        Worker(server_info={"enable_lora": True}) as engine,
        start_gateway("smollm2", engine=engine, engine_restart_seconds=60) as gateway,
    ):
        ids = gateway.encode(f"{REPLY}<|im_end|>")
        gateway.engine.script = lambda body: ids
        yield gateway


@pytest.fixture
async def client(gateway):
    async with GatewayClient(gateway.url) as client:
        yield client


@pytest.fixture
def checks_often(monkeypatch):
    monkeypatch.setattr(weights_watch, "CHECK_SECONDS", 0)
    monkeypatch.setattr(weights_watch, "RECHECK_SECONDS", 0)


def on_policy(client, runner=solve, **options):
    return client.buffer(({} for _ in count()), runner, **{"max_staleness": 0, "capacity": 1} | options)


async def sampled_from(buffer):
    [group] = (await buffer.take(1)).groups
    return group.weight_versions


async def test_a_restart_after_the_step_is_named_and_waited_out(gateway, client, caplog, checks_often):
    engine = gateway.engine

    async def restarting(*, session):
        if engine.version == "1" and len(engine.log) == 1:
            engine.version = "default"
        await chat(session)
        return TaskResult(reward=1)

    async with on_policy(client, restarting) as buffer:
        assert await sampled_from(buffer) == ["default"]
        engine.version = "1"
        buffer.step()
        taking = asyncio.create_task(sampled_from(buffer))
        await until(lambda: BEHIND.format("default", "1") in caplog.text or taking.done())
        engine.version = "1"
        assert await taking == ["1"]
        assert buffer.stats()["buffer/lost"] == 0


@pytest.mark.parametrize(("given", "needed"), [(None, "1"), (2, "2")])
async def test_a_restart_before_the_step_lowers_nothing(gateway, client, caplog, checks_often, given, needed):
    gateway.engine.version = "1"
    async with on_policy(client) as buffer:
        await buffer.take(1)
        gateway.engine.version = "default"
        buffer.step(weight_version=given)
        taking = asyncio.create_task(sampled_from(buffer))
        await until(lambda: BEHIND.format("default", needed) in caplog.text or taking.done())
        gateway.engine.version = "2"
        assert await taking == ["2"]


async def test_a_first_push_counts_though_the_gateway_never_saw_it(gateway, client):
    engine = gateway.engine

    async def fall_back():
        engine.version = "default"

    async with on_policy(client) as buffer:
        await buffer.take(1)
        engine.before["/continue_generation"] = fall_back
        await asyncio.to_thread(push_weights, engine.url, "unseen", 1, admin_key=ADMIN_KEY)
        buffer.step()
        assert (await asyncio.to_thread(buffer.state_dict))["weight_version"] == "1"


@pytest.mark.parametrize("pushed", ["0", "resumed"])
async def test_a_resumed_run_waits_for_a_push_under_any_label(gateway, client, caplog, checks_often, pushed):
    async with on_policy(client) as buffer:
        await buffer.take(1)
        gateway.engine.version = "7"
        buffer.step()
        state = json.loads(json.dumps(await asyncio.to_thread(buffer.state_dict)))
    gateway.engine.version = "default"
    async with on_policy(client, state=state) as buffer:
        taking = asyncio.create_task(sampled_from(buffer))
        await until(lambda: BEHIND.format("default", "7") in caplog.text or taking.done())
        gateway.engine.version = pushed
        assert await asyncio.wait_for(taking, 20) == [pushed]


async def test_a_state_from_after_the_block_has_the_last_steps_label(gateway, client):
    async with on_policy(client) as buffer:
        await buffer.take(1)
        gateway.engine.version = "1"
        gateway.engine.before["/model_info"] = lambda: asyncio.sleep(0.1)
        buffer.step()
    assert buffer.state_dict()["weight_version"] == "1"


async def test_a_new_run_starts_from_the_first_weights_on_a_used_gateway(gateway, client, caplog):
    for label in ("50", "default"):
        gateway.engine.version = label
        async with on_policy(client) as buffer:
            for _ in range(2):
                assert await sampled_from(buffer) == [label]
                buffer.step()
    assert "episodes need" not in caplog.text


@pytest.mark.parametrize("given", [None, 0])
async def test_groups_in_flight_run_again_when_the_count_starts_anew(gateway, client, given):
    gateway.engine.version, began = "50", []

    async def spanning(*, session):
        await chat(session)
        began.append(session)
        await until(lambda: gateway.engine.version == "0")
        await chat(session)
        return TaskResult(reward=1)

    async with on_policy(client, spanning, max_staleness=None, weight_version=50) as buffer:
        await until(lambda: began)
        gateway.engine.version = "0"
        buffer.step(given)
        assert await asyncio.wait_for(sampled_from(buffer), 20) == ["0"]
        assert buffer.stats()["buffer/stale"] == 1


@pytest.mark.parametrize(("found", "pushed"), [("50", "0"), ("abc", "fed")])
async def test_a_push_that_no_step_follows_counts_too(gateway, client, caplog, checks_often, found, pushed):
    """As when a new run opens its buffer first, or a trainer calls `step` before it pushes."""
    gateway.engine.version = found
    async with on_policy(client) as buffer:
        await buffer.take(1)
        await asyncio.to_thread(push_weights, gateway.engine.url, "unseen", pushed, admin_key=ADMIN_KEY)
        await until(lambda: buffer.state_dict()["weight_version"] == pushed)
        assert await sampled_from(buffer) == [pushed]
    assert "episodes need" not in caplog.text


async def test_a_push_from_before_the_step_does_not_lower_its_label(gateway, client, caplog, checks_often):
    async with on_policy(client) as buffer:
        await buffer.take(1)
        await asyncio.to_thread(push_weights, gateway.engine.url, "unseen", 1, admin_key=ADMIN_KEY)
        buffer.step(weight_version=2)
        taking = asyncio.create_task(sampled_from(buffer))
        await until(lambda: BEHIND.format("1", "2") in caplog.text or taking.done())
        gateway.engine.version = "2"
        assert await taking == ["2"]


async def test_groups_span_a_push_of_a_hash_that_is_seen_before_its_step(
    gateway, client, caplog, checks_often
):
    gateway.engine.version, began, stepped = "abc", Event(), Event()

    async def spanning(*, session):
        await chat(session)
        began.set()
        await until(stepped.is_set)
        return TaskResult(reward=1)

    async with on_policy(client, spanning, max_staleness=None) as buffer:
        taking = asyncio.create_task(sampled_from(buffer))
        await until(began.is_set)
        gateway.engine.version = "fed"
        await until(lambda: BEHIND.format("fed", "abc") in caplog.text)
        buffer.step("fed")
        stepped.set()
        assert await taking == ["abc"]


async def test_no_session_is_made_until_the_gateway_has_told_the_label(gateway, checks_often):
    requests, outage = [], []

    def mishap(request):
        requests.append(request.path)
        return web.Response(status=503) if request.path == "/weights" and outage and outage.pop() else None

    async with client_through(gateway, mishap) as client, on_policy(client) as buffer:
        await buffer.take(1)
        outage += [True] * 3
        requests.clear()
        buffer.step()
        await buffer.take(1)
    assert requests[: requests.index("/sessions")].count("/weights") >= 4


async def test_a_gateway_without_the_route_works_with_one_warning(gateway, caplog):
    def older(request):
        return web.Response(status=404) if request.path == "/weights" else None

    async with client_through(gateway, older) as client, on_policy(client) as buffer:
        for _ in range(2):
            assert await asyncio.wait_for(sampled_from(buffer), 20) == ["default"]
            buffer.step()
    assert caplog.text.count("does not tell which weights") == 1


async def test_a_bad_label_is_refused_and_takes_no_step(client):
    async with on_policy(client) as buffer:
        for label in ("", 1.5, True):
            with pytest.raises(ValueError, match="weight_version"):
                buffer.step(label)
        assert buffer.stats()["buffer/step"] == 0


async def test_the_trainer_of_another_adapter_may_count_lower(gateway, client, caplog, checks_often):
    engine = gateway.engine

    async def beside_another_trainer(*, session):
        await chat(session)
        engine.version, polls = "3", engine.polls
        await chat(session)
        await until(lambda: engine.polls > polls + 4)
        return TaskResult(reward=1)

    engine.version = "50"
    async with on_policy(client, beside_another_trainer, adapter="solver") as buffer:
        [episode] = (await buffer.take(1)).episodes
        assert [exchange.versions[0]["version"] for exchange in engine.log[:2]] == ["50", "3"]
        buffer.step(weight_version=3)
        assert (episode.reward_score, buffer.stats()["buffer/lost"]) == (1, 0)
    assert "episodes need" not in caplog.text
