"""What agents and trainers see of an engine's restart. `tests/engines` has the cases."""

import asyncio

import pytest
from msgspec.structs import astuple

from client_sdk import GatewayClient, TaskResult
from client_sdk.calling import OutOfTime
from tests.protocols.clients import CLIENTS
from tools.support.gateway import SessionUnderTest

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("gateway_service.engines.waiting.POLL_SECONDS", 0.002)
    monkeypatch.setattr("gateway_service.engines.pool.POLL_SECONDS", 0.05)


def saying_hi(gateway):
    gateway.engine.script = lambda body: gateway.encode("Hi<|im_end|>")
    return gateway.engine


async def hello(gateway, session):
    await SessionUnderTest(gateway, *astuple(session)).chat(HELLO)


async def waiting(gateway, count):
    async with asyncio.timeout(60):
        while await gateway.metric("gateway_waiting_turns") != count:
            await asyncio.sleep(0.01)


async def test_every_client_outwaits_a_restart_with_keep_alives_on_its_stream(start_gateway):
    async with start_gateway(engine_restart_seconds=60, keep_alive_seconds=0.02) as gateway:
        engine = saying_hi(gateway)
        agents = [client(await gateway.session(), stream) for client in CLIENTS for stream in (False, True)]
        raw = await gateway.session()
        await engine.stop()
        replies = [asyncio.create_task(agent.tell("Hello").ask()) for agent in agents]
        body = {"model": "policy", "messages": HELLO, "stream": True}
        async with gateway.http.post(f"{raw.base_url}/chat/completions", json=body) as stream:
            for _ in range(3):
                await stream.content.readuntil(b"\n\n")
            await waiting(gateway, len(agents) + 1)
            await engine.start()
            assert (await stream.read()).endswith(b"data: [DONE]\n\n")
        assert [(await reply).text for reply in replies] == ["Hi"] * len(agents)
        for agent in agents:
            answer = await agent.session.finalize()
            [[turn]] = [row["turns"] for row in answer["trajectories"]]
            assert (answer["incidents"], turn["notes"]) == ({}, ["waited_for_engine"])


@pytest.mark.parametrize("comes_back", [False, True], ids=["while it waits", "afterwards"])
async def test_the_policy_does_not_pay_for_the_time_of_a_restart(start_gateway, comes_back):
    async def agent(session):
        await engine.stop()
        reply = asyncio.create_task(hello(gateway, session))
        if comes_back:
            await waiting(gateway, 1)
            await engine.start()
        await reply
        await asyncio.Event().wait()

    async with start_gateway(engine_restart_seconds=60) as gateway, GatewayClient(gateway.url) as trainer:
        engine = saying_hi(gateway)
        episode = await trainer.run_episode({}, agent, timeout=1, timeout_reward=-1)
    assert (episode.stop_reason, episode.reward_score) == ("infrastructure", None)


async def test_nor_does_it_where_the_turn_that_waited_is_in_no_selected_row(start_gateway):
    async def agent(session):
        await engine.stop()
        aside = asyncio.create_task(hello(gateway, session))
        await waiting(gateway, 1)
        await engine.start()
        await aside
        await SessionUnderTest(gateway, *astuple(session)).chat(HELLO * 3)
        raise OutOfTime("The time is up.")

    async with start_gateway(engine_restart_seconds=60) as gateway, GatewayClient(gateway.url) as trainer:
        engine = saying_hi(gateway)
        episode = await trainer.run_episode({}, agent, select="main", timeout_reward=-1)
    assert (episode.stop_reason, episode.reward_score) == ("infrastructure", None)


async def test_a_parallel_turn_that_ends_late_does_not_take_the_session_back(start_gateway):
    async with start_gateway() as gateway:
        engine, hold = saying_hi(gateway), asyncio.Event()
        engine.version = "1"
        session = await gateway.session(weight_version="1")
        gateway.say("Hi", hold=hold)
        slow = asyncio.create_task(session.chat(HELLO))
        await engine.asked()
        engine.version = "2"
        await session.chat(HELLO * 2)
        engine.version = "1"
        hold.set()
        await slow
        refused = await session.ask(HELLO * 3)
    assert "has the weights '1', but a session expects '2'" in refused.error["message"]


async def test_a_replica_that_saw_no_push_holds_workers_to_the_same_weights(start_gateway, redis_url):
    async with start_gateway(redis=redis_url) as first:
        engine = saying_hi(first)
        engine.update_version("apple")
        session = await first.session(weight_version="apple")
        await session.chat(HELLO)
        engine.update_version("pear")
        assert (await first.request("GET", "/weights")).json == {"weight_version": "pear"}
        async with start_gateway(engine=engine, redis=redis_url) as second:
            session = session.on(second)
            await session.chat(HELLO)
            await engine.stop()
            await second.request("GET", "/weights")
            engine.version = "apple"
            await engine.start()
            refused = await session.ask(HELLO)
            assert (refused.status, refused.error["code"]) == (503, "unavailable")
            assert "has the weights 'apple', but a session expects 'pear'" in refused.error["message"]
            [worker] = (await second.request("GET", "/engines")).json["engines"]
            assert "had the weights 'pear', and has fallen back to 'apple'" in worker["problem"]
            answer = await session.finalize()
    assert answer["incidents"] == {"engine": 1}
    turns = [turn for row in answer["trajectories"] for turn in row["turns"]]
    assert sorted(span["version"] for turn in turns for span in turn["weight_versions"]) == ["apple", "pear"]


async def test_a_batch_takes_a_step_as_its_label(gateway, caplog):
    async def agent(session):
        await hello(gateway, session)
        return TaskResult(reward=1)

    saying_hi(gateway).update_version("7")
    async with GatewayClient(gateway.url) as trainer:
        [episode] = (await trainer.run_batch([{}], agent, weight_version=7)).episodes
        assert "expect the weights" not in caplog.text
        early = await trainer.run_episode({}, agent, weight_version=8, error_reward=-1)
        for wrong in ("", True, 1.5):
            with pytest.raises(ValueError, match="weight_version"):
                await trainer.run_batch([{}], agent, weight_version=wrong)
    assert "Episodes expect the weights '8', and the engines last had '7'" in caplog.text
    assert list(episode.weight_versions) == ["7"]
    assert (early.stop_reason, early.reward_score) == ("infrastructure", None)
