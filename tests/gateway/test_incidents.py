"""What a session records of the requests that failed."""

import asyncio
import time

import pytest

from client_sdk.records import FAULT_HEADER
from tests.engines.support import until
from tests.gateway.agents import TOOLS, talk
from tools.support.gateway import system, user
from tools.support.scripted_engine import Scripted

HI = [user("Hi.")]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("gateway_service.runtime.watch.POLL_SECONDS", 0.02)
    monkeypatch.setattr("gateway_service.engines.pool.POLL_SECONDS", 0.02)


async def incidents_of(session):
    return (await session.gateway.request("GET", f"{session.path}/rows")).json["incidents"]


async def fail(session, messages, **parameters):
    session.gateway.say("Lost.", broken="no_logprobs")
    assert (await session.ask(messages, **parameters)).status == 502


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", [{"status": 500}, {"broken": "nan", "delay": 0.01}])
async def test_an_engines_failure_stands_until_the_request_gets_its_reply(gateway, session, fault, stream):
    history = [*await talk(session, HI, "One."), user("More.")]
    for _ in range(2):
        gateway.say("Lost again.", **fault)
        await session.ask(history, stream=stream)
    await talk(session, [system("Another."), user("A title?")], "Title.")
    assert await incidents_of(session) == {"engine": 1}
    await talk(session, history, "Two.")
    assert (await session.finalize())["incidents"] == {}


@pytest.mark.parametrize("turns_before", [0, 1])
async def test_a_request_that_goes_on_from_the_failed_one_makes_it_good(session, turns_before):
    history = [*await talk(session, HI, *["One."] * turns_before), user("More.")]
    await fail(session, history)
    await talk(session, [*history, user("That failed. Go on."), user("Please.")], "Two.")
    assert await incidents_of(session) == {}


async def test_an_earlier_reply_to_the_same_request_does_not(session):
    history = await talk(session, HI, "One.")
    assert (await session.summary())["incident_records"] == 0
    await fail(session, HI)
    assert await incidents_of(session) == {"engine": 1}
    await talk(session, [*history, user("More.")], "Two.")
    assert await incidents_of(session) == {}
    assert (await session.summary())["incident_records"] > 0


async def test_the_limit_is_that_of_the_last_request(gateway):
    session = await gateway.session(max_context_tokens=100)
    history = await talk(session, HI, "One.")
    assert (await session.ask([*history, user("word " * 200)])).status == 400
    assert (await gateway.request("GET", f"{session.path}/rows")).json["limit"] == "context_overflow"
    await talk(session, [user("In short.")], "Two.")
    assert (await session.finalize())["limit"] is None


async def test_a_turn_that_waits_for_a_paused_engine_has_an_incident_for_as_long(gateway, session):
    gateway.engine.pause()
    gateway.say("One.")
    asking = asyncio.create_task(session.chat(HI))
    async with asyncio.timeout(30):
        while await incidents_of(session) != {"engine": 1}:
            await asyncio.sleep(0.02)
    gateway.engine.resume()
    await asking
    assert (await session.finalize())["incidents"] == {}


async def test_hanging_up_on_a_healthy_engine_is_no_incident(gateway, session):
    gateway.say("One two.", hold=asyncio.Event())
    asking = asyncio.create_task(session.ask(HI))
    exchange = await gateway.engine.asked()
    await asyncio.sleep(0.1)
    asking.cancel()
    await exchange.ended.wait()
    assert (await session.finalize())["incidents"] == {}


async def test_a_full_replica_is_the_flooders_fault_and_nobody_elses(start_gateway, redis_url):
    async with start_gateway(redis=redis_url, max_requests=3) as gateway:
        flooder, victim = (
            await gateway.session(),
            await gateway.session(template_kwargs={"enable_thinking": False}),
        )
        hold = asyncio.Event()
        for _ in range(3):
            gateway.say("Yes.", hold=hold)
        flood = [asyncio.create_task(flooder.ask([user(f"Vote {number}.")])) for number in range(12)]
        await until(lambda: sum(task.done() for task in flood) == 9)
        refused = await victim.ask(HI, tools=TOOLS)
        hold.set()
        faults = [one.headers.get(FAULT_HEADER) for one in await asyncio.gather(*flood) if one.status == 429]
        assert faults == ["agent"] * 9
        assert (await incidents_of(flooder)).keys() <= {"flood"}

        assert refused.status == 429 and FAULT_HEADER not in refused.headers
        await talk(victim, [user("A title?")], "Title.")
        assert await incidents_of(victim) == {"capacity": 1}
        await talk(victim, HI, "One.", tools=TOOLS)
        assert await incidents_of(victim) == {}


@pytest.mark.parametrize(("requests", "cause"), [(2, "engine"), (80, "flood")])
async def test_a_busy_engine_is_the_fault_of_a_session_that_floods_it(gateway, session, requests, cause):
    gateway.engine.script = lambda _: Scripted([], status=503)
    responses = await asyncio.gather(*(session.ask([user(f"Vote {number}.")]) for number in range(requests)))
    assert {response.status for response in responses} == {503}
    assert (await session.finalize())["incidents"] == {cause: requests}


async def test_the_agents_own_mistakes_are_not_the_infrastructures(start_gateway):
    async with start_gateway(max_body_bytes=1000) as gateway:
        session = await gateway.session()
        assert (await session.ask([user("x" * 2000)])).status == 413
        assert (await session.ask(HI, temperature="hot")).status == 400
        assert (await session.finalize())["incidents"] == {"refused": 1}


async def test_a_turn_records_its_time_and_a_malformed_call(gateway, session):
    before = time.time()
    await talk(session, HI, "<tool_call>\n{broken", "Fine.", tools=TOOLS)
    first, second = (await session.rows())[0].turns
    assert before <= first.began_at < first.began_at + first.seconds <= second.began_at <= time.time()
    assert (first.notes, second.notes, first.cached_tokens) == (("malformed_call",), (), 0)


async def test_a_pause_that_is_long_over_excuses_no_hang_up(gateway, session):
    gateway.say("On and on.", hold=asyncio.Event())
    asking = asyncio.create_task(session.ask(HI))
    exchange = await gateway.engine.asked()
    async with asyncio.timeout(30):
        for change, expected in [
            (lambda: gateway.engine.pause("retract"), {"engine": 1}),
            (gateway.engine.resume, {}),
        ]:
            change()
            while await incidents_of(session) != expected:
                await asyncio.sleep(0.02)
    asking.cancel()
    await exchange.ended.wait()
    assert (await session.finalize())["incidents"] == {}


@pytest.mark.parametrize(
    ("refused", "answered", "limit"),
    [("solver", "judge", "context_overflow"), ("judge", None, "context_overflow"), ("judge", "judge", None)],
)
async def test_a_frozen_agents_reply_does_not_hide_the_policys_limit(gateway, refused, answered, limit):
    session = await gateway.session(agents={"solver": {}, "judge": {"train": False}}, max_context_tokens=100)
    await talk(session, HI, "One.", model="solver")
    assert (await session.ask([user("word " * 200)], model=refused)).status == 400
    if answered:
        await talk(session, [user("Judge.")], "Bad.", model=answered)
    assert (await session.finalize())["limit"] == limit


async def test_sessions_that_fill_a_replica_evenly_are_not_flooding(start_gateway):
    async with start_gateway(max_requests=4) as gateway:
        sessions, hold = [await gateway.session() for _ in range(2)], asyncio.Event()
        await talk(sessions[0], HI, "An earlier reply.")
        gateway.engine.script = lambda _: Scripted(gateway.encode("Yes.<|im_end|>"), hold=hold)
        busy = asyncio.gather(*(session.chat([user("Vote.")]) for session in sessions * 2))
        await gateway.engine.asked(5)
        assert (await sessions[0].ask(HI)).status == 429
        count = {"model": "policy", "messages": HI}
        assert (await sessions[1].post("messages/count_tokens", count)).status == 429
        hold.set()
        await busy
        assert [await incidents_of(session) for session in sessions] == [{"capacity": 1}] * 2
        assert (await sessions[1].post("messages/count_tokens", count)).status == 200
        assert (await sessions[1].finalize())["incidents"] == {}


async def test_the_id_of_a_stream_that_was_left_is_not_taken_for_a_lost_turn(gateway, session):
    gateway.say("One two three.", hold=asyncio.Event(), hold_after=2)
    async with await session.openai.chat.completions.create(
        model="policy", messages=HI, stream=True
    ) as stream:
        turn_id = (await anext(stream)).id
    answer = await gateway.request("POST", f"{session.path}/finalize?final_turn={turn_id}")
    assert answer.json["incidents"] == {}


async def test_the_agents_own_failures_leave_room_for_the_infrastructures(gateway, monkeypatch):
    monkeypatch.setattr("gateway_service.runtime.incidents.MAX_INCIDENTS", 4)
    session = await gateway.session(max_context_tokens=100)
    for number in range(5):
        await session.ask([user(f"{number} " * 200)])
    await fail(session, HI)
    assert (await session.finalize())["incidents"] == {"context_overflow": 2, "engine": 1}
