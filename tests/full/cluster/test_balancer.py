"""deploy/haproxy.cfg, in a real HAProxy, in front of real replicas."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from yarl import URL

from tools.cluster.topology import Cluster
from tools.support.gateway import connect, user
from tools.support.models import model_folder
from tools.support.scripted_engine import ScriptedEngine

TURNS = "gateway_turns_total"


@pytest.fixture(scope="module")
async def running(tmp_path_factory):
    async with AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(Cluster(tmp_path_factory.mktemp("cluster")))
        engine = await stack.enter_async_context(ScriptedEngine(api_key=cluster.key("ENGINE_API_KEY")))
        await cluster.start([engine.url], "--model", model_folder("smollm2"), replicas=2)
        gateway = connect(cluster.url, engine, "smollm2", cluster.key("GATEWAY_ADMIN_KEY"))
        yield cluster, await stack.enter_async_context(gateway)


@pytest.fixture
def cluster(running):
    return running[0]


@pytest.fixture
def gateway(running):
    return running[1]


async def turns_of(replica):
    async with connect(replica.url) as direct:
        return await direct.metric(TURNS)


async def talk_until_served_by(replica, session, messages):
    before = await turns_of(replica)
    async with asyncio.timeout(120):
        while await turns_of(replica) == before:
            session.gateway.say(f"Reply {len(messages)}")
            messages += [await session.chat(messages), user("Go on")]
            await asyncio.sleep(0.1)


async def held_turn(session):
    """A turn that stays in the engine until the event is set."""
    engine, hold = session.gateway.engine, asyncio.Event()
    session.gateway.say("Held back", hold=hold, hold_after=1)
    count = len(engine.log)
    turn = asyncio.create_task(session.chat([user("Hi")]))
    return turn, hold, await engine.asked(count + 1)


async def replica_with_the_turn(cluster):
    for replica in cluster.replicas:
        async with connect(replica.url, admin_key=cluster.key("GATEWAY_ADMIN_KEY")) as direct:
            if (await direct.request("GET", "/engines")).json["engines"][0]["in_flight"]:
                return replica
    raise AssertionError("No replica has a turn in flight.")


async def test_one_session_visits_every_replica_and_one_added_later(cluster, session):
    messages = [user("Hi")]
    await cluster.add_replica()
    for replica in cluster.replicas:
        await talk_until_served_by(replica, session, messages)
    [row] = await session.rows()
    assert row.num_turns == len(messages) // 2


async def test_agents_are_sent_to_the_balancer(cluster, session):
    assert session.base_url == f"{cluster.url}/sessions/{session.session_id}/v1"


async def test_control_routes_need_the_key_that_was_made(gateway):
    assert (await gateway.request("POST", "/sessions", {}, key="")).status == 401


@pytest.mark.parametrize("path", ["/metrics", "/metrics/", "/metrics?a=b", "/%6detrics"])
async def test_metrics_are_not_published(cluster, gateway, path):
    for root, status in [(cluster.replicas[0].url, 200), (cluster.url, 404)]:
        async with gateway.http.get(URL(root + path, encoded=True)) as response:
            assert response.status == status


async def test_a_stream_arrives_while_it_is_sampled(gateway, session):
    hold = asyncio.Event()
    gateway.say("One two three four", hold=hold, hold_after=2)
    text = ""
    async with asyncio.timeout(60):
        stream = await session.openai.chat.completions.create(model="m", messages=[user("Hi")], stream=True)
        async for chunk in stream:
            if text := text + (chunk.choices[0].delta.content or ""):
                hold.set()
    assert text == "One two three four"


async def test_hanging_up_reaches_the_engine(session):
    turn, _, exchange = await held_turn(session)
    turn.cancel()
    await asyncio.wait_for(exchange.ended.wait(), 60)
    assert exchange.hung_up
    assert await session.rows() == []


async def test_a_turn_outlives_its_replica_though_the_agent_never_retries(cluster, gateway, session):
    turn, _, _ = await held_turn(session)
    gateway.say("From another replica")
    replica = await replica_with_the_turn(cluster)
    replica.kill()
    assert (await turn)["content"] == "From another replica"
    await replica.start()


async def test_a_draining_replica_ends_its_turn_while_others_take_new_ones(cluster, gateway, session):
    turn, hold, _ = await held_turn(session)
    replica = await replica_with_the_turn(cluster)
    status = asyncio.create_task(replica.terminate())
    other = await gateway.session()
    for number in range(10):
        gateway.say(f"Reply {number}")
        assert (await other.chat([user(f"Question {number}")]))["content"] == f"Reply {number}"
    hold.set()
    assert (await turn)["content"] == "Held back"
    assert await status == 0
    await replica.start()


async def test_rows_can_be_fetched_with_no_engine(gateway, session):
    gateway.say("Hello")
    await session.chat([user("Hi")])
    await gateway.engine.stop()
    try:
        # Long enough for the balancer's checks to take a replica out.
        await asyncio.sleep(8)
        assert (await gateway.request("GET", "/readyz")).error["message"] == "No engine is usable."
        assert len(await session.rows()) == 1
    finally:
        await gateway.engine.start()


async def test_with_no_replica_clients_are_told_to_retry_and_sessions_are_kept(cluster, gateway, session):
    gateway.say("Hello")
    await session.chat([user("Hi")])
    for service in [*cluster.replicas, cluster.redis]:
        service.kill()
    refusal = await session.ask([user("Hi")])
    assert (refusal.status, refusal.headers["retry-after"]) == (503, "10")
    assert "No gateway replica is up" in refusal.error["message"]
    await cluster.redis.start()
    await asyncio.gather(*(replica.start() for replica in cluster.replicas))
    async with asyncio.timeout(60):
        while (await gateway.request("GET", "/healthz")).status != 200:
            await asyncio.sleep(0.1)
    [row] = await session.rows()
    assert row.messages[-1]["content"] == "Hello"
