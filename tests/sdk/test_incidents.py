"""An outage costs the policy nothing, whatever its agent makes of it. Its own doing is no outage."""

import asyncio

import anthropic
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from msgspec.structs import replace

from client_sdk import CommandRunner, GatewayClient, TaskResult
from tests.sdk.agents import chat, user
from tools.support.gateway import gemini_client
from tools.support.redis_server import RedisServer
from tools.support.scripted_engine import Scripted

REWARDS = {"limit_reward": -1, "error_reward": -2, "timeout_reward": -3}
ASK = """
ask() {
  printf '{"model": "policy", "messages": [{"role": "user", "content": "%s"}]}' "$1" |
  curl -sSf --noproxy '*' -H "Authorization: Bearer $OPENAI_API_KEY" -d @- "$OPENAI_BASE_URL/chat/completions"
}
"""


def curl(script):
    """Its grader gives 0 to all."""
    return CommandRunner(["sh", "-c", ASK + script], grader=lambda: TaskResult(0), prompt_key=None)


def assert_lost(episode, cause):
    assert (episode.stop_reason, episode.status, episode.scored) == ("infrastructure", "failed", False)
    assert episode.incidents == {cause: 1}
    assert f"({cause}: 1 request)" in episode.error.splitlines()[0]
    assert {row.reward_score for row in episode.trajectories} <= {None}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("client_sdk.running.backoff.FIRST_PAUSE", 0)


def refuse(gateway, status):
    """The engine is ready all the while, and fails each prompt that says "doomed"."""
    ids = gateway.encode("Hello<|im_end|>")

    def script(body):
        if "doomed" in gateway.decode(body["input_ids"]):
            return Scripted(ids, status=status, message="Broken")
        return ids

    gateway.engine.script = script


@pytest.mark.parametrize(
    ("status", "script", "rows"),
    [
        (500, "ask one; ask doomed", 1),
        (503, "ask one; ask doomed", 1),
        (500, "ask doomed", 0),
        (500, "ask one; ask doomed; exit 0", 1),
        (500, "ask doomed; ask 'the engine is back'", 1),
    ],
)
async def test_a_failing_engine_loses_the_episode(client, gateway, status, script, rows):
    refuse(gateway, status)
    episode = await client.run_episode({}, curl(script), retries=1, **REWARDS)
    assert_lost(episode, "engine")
    assert (episode.attempts, len(episode.trajectories)) == (2, rows)
    assert [attempt.stop_reason for attempt in episode.earlier_attempts] == ["infrastructure"]


async def test_an_agent_that_asks_again_and_is_answered_has_lost_nothing(client, gateway):
    async def runner(**arguments):
        working = gateway.engine.script
        refuse(gateway, 500)
        await curl("ask doomed")(**arguments)
        gateway.engine.script = working
        return await curl("ask doomed")(**arguments)

    episode = await client.run_episode({}, runner)
    assert (episode.stop_reason, episode.reward_score, episode.incidents) == ("done", 0, {})


async def test_an_agent_that_waits_out_its_time_pays_only_if_nothing_failed(client, gateway):
    refuse(gateway, 500)
    lost, slow = await asyncio.gather(
        client.run_episode({}, curl("ask one; ask doomed; sleep 600"), timeout=2, **REWARDS),
        client.run_episode({}, curl("ask one; sleep 600"), timeout=2, **REWARDS),
    )
    assert_lost(lost, "engine")
    assert (slow.stop_reason, slow.status, slow.reward_score) == ("timeout", "timeout", -3)


async def test_a_full_redis_loses_the_episode(start_gateway, monkeypatch):
    async def runner(**arguments):
        await chat(arguments["session"])
        with redis.client() as admin:
            admin.config_set("maxmemory", 1)
        return await curl("ask two")(**arguments)

    monkeypatch.setattr("gateway_service.stores.redis.COMMIT_PATIENCE_SECONDS", 0.05)
    with RedisServer() as redis:
        async with start_gateway("smollm2", redis=redis.url) as gateway, GatewayClient(gateway.url) as client:
            gateway.engine.script = lambda body: gateway.encode("Hello<|im_end|>")
            assert_lost(await client.run_episode({}, runner, **REWARDS), "store")


async def with_openai(session, text, on_event=None):
    async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key, max_retries=0) as agent:
        reply = await agent.chat.completions.create(
            model="policy", messages=[user(text)], stream=bool(on_event)
        )
        return [on_event() async for _ in reply] if on_event else reply


async def with_anthropic(session, text, on_event=None):
    url = session.anthropic_base_url
    async with anthropic.AsyncAnthropic(base_url=url, api_key=session.api_key, max_retries=0) as agent:
        reply = await agent.messages.create(
            model="policy", max_tokens=9, messages=[user(text)], stream=bool(on_event)
        )
        return [on_event() async for _ in reply] if on_event else reply


async def with_gemini(session, text, on_event=None):
    async with gemini_client(session.gemini_base_url, session.api_key) as agent:
        if not on_event:
            return await agent.models.generate_content(model="policy", contents=text)
        return [
            on_event() async for _ in await agent.models.generate_content_stream(model="m", contents=text)
        ]


async def with_blocking_gemini(session, text):
    def ask():
        with gemini_client(session.gemini_base_url, session.api_key, blocking=True) as agent:
            return agent.models.generate_content(model="policy", contents=text)

    return await asyncio.to_thread(ask)


@pytest.mark.parametrize("ask", [with_openai, with_gemini, with_blocking_gemini])
@pytest.mark.parametrize(
    ("answer", "stop_reason"),
    [
        (b"HTTP/1.1 503 Away\r\nContent-Length: 2\r\n\r\n{}", "infrastructure"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{", "infrastructure"),
        (b"HTTP/1.1 400 Bad\r\nContent-Length: 2\r\n\r\n{}", "error"),
    ],
    ids=["no replica", "cut off", "refused"],
)
async def test_a_failure_that_no_session_records_is_told_by_the_clients_error(
    client, ask, answer, stop_reason
):
    async def balancer(reader, writer):
        await reader.readuntil(b"Hi")
        writer.write(answer)
        writer.write_eof()
        await reader.read()
        writer.close()

    async def runner(*, session):
        await chat(session)
        try:
            await ask(replace(session, base_url=url, anthropic_base_url=url), "Hi")
        except Exception as error:
            raise RuntimeError("The agent failed") from error

    async with await asyncio.start_server(balancer, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        episode = await client.run_episode({}, runner, **REWARDS)
    assert (episode.stop_reason, episode.incidents) == (stop_reason, {})


@pytest.mark.parametrize("ask", [with_openai, with_anthropic, with_gemini])
async def test_a_failure_as_a_streams_last_event_is_run_again(client, gateway, ask):
    def abort_once():
        if not begun.is_set():
            gateway.engine.abort_all()
            begun.set()

    async def runner(*, session):
        try:
            await ask(session, "Hi", abort_once)
        except Exception as error:
            statuses.append(getattr(error, "status_code", 200))
            raise
        return TaskResult(1)

    statuses, begun = [], asyncio.Event()
    gateway.say("One two three four five", hold=begun, hold_after=3)
    episode = await client.run_episode({}, runner, retries=1, on_abort="fail", **REWARDS)
    assert (statuses, episode.reward_score, episode.attempts) == ([200], 1, 2)
    assert "(engine: 1 request)" in episode.earlier_attempts[0].error


@pytest.mark.parametrize("ask", [with_openai, with_anthropic, with_gemini])
async def test_the_agents_own_flood_is_its_own_failure(client, gateway, monkeypatch, ask):
    async def runner(*, session):
        release = asyncio.Event()
        gateway.say("Hello", hold=release)
        held = asyncio.create_task(chat(session))
        await gateway.engine.asked()
        try:
            await ask(session, "One too many")
        finally:
            release.set()
            await held

    monkeypatch.setattr("gateway_service.http.load.SESSION_SHARE", 1)
    episode = await client.run_episode({}, runner, retries=1, **REWARDS)
    assert (episode.stop_reason, episode.reward_score, episode.incidents) == ("error", -2, {"flood": 1})
    assert "429" in episode.error


@pytest.mark.parametrize("ask", [with_openai, with_gemini])
async def test_a_flood_that_is_told_inside_a_stream_is_no_outage(client, ask):
    async def flooded(_):
        event = b'data: {"error": {"code": 429, "message": "A flood."}}\n\n'
        return web.Response(body=event, content_type="text/event-stream")

    async def runner(*, session):
        await chat(session)
        url = str(server.make_url(""))
        await ask(replace(session, base_url=url, anthropic_base_url=url), "Hi", lambda: None)

    async with RawTestServer(flooded) as server:
        episode = await client.run_episode({}, runner, **REWARDS)
    assert (episode.stop_reason, "A flood." in episode.error) == ("error", True)


async def test_an_oversize_body_is_the_agents_own_failure(start_gateway):
    async def runner(*, session):
        await chat(session)
        await with_openai(session, "x" * 2_000_000)

    async with start_gateway("smollm2", max_body_bytes=1000) as gateway, GatewayClient(gateway.url) as client:
        gateway.engine.script = lambda body: gateway.encode("Hello<|im_end|>")
        raised = await client.run_episode({}, runner, retries=1, **REWARDS)
        graded = await client.run_episode({}, curl(f"ask one; ask {'x' * 2000}"), retries=1, **REWARDS)
    assert [(one.stop_reason, one.reward_score, one.incidents) for one in (raised, graded)] == [
        ("error", -2, {"refused": 1}),
        ("done", 0, {"refused": 1}),
    ]
