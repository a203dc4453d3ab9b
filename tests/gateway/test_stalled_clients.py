"""A client that neither reads nor sends holds up no drain, and keeps no engine past its session."""

import asyncio
import json
import socket

import h2.connection
import pytest

from gateway_service.http.app import create_app
from gateway_service.runtime import serving
from gateway_service.runtime.gateway import open_gateway
from gateway_service.settings import Settings
from gateway_service.stores.redis import open_redis
from tools.support.gateway import connect, user
from tools.support.models import model_folder
from tools.support.scripted_engine import ScriptedEngine

BODY = json.dumps({"model": "policy", "messages": [user("Hi.")], "stream": True}).encode()


@pytest.fixture
async def gateway(start_gateway, redis_url, monkeypatch):
    """With long times, and small buffers, which a short reply fills. `drain()` is what SIGTERM does."""
    monkeypatch.setattr("gateway_service.runtime.draining.STALL_SECONDS", 0.2)
    monkeypatch.setattr("gateway_service.runtime.serving.CLOSING_SECONDS", 0.1)
    listener, stop = serving.listen("127.0.0.1", 0), asyncio.Event()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    async with ScriptedEngine() as engine, connect(serving.url_of(listener), engine) as gateway:
        settings = Settings(
            model=str(model_folder("qwen3")), engines=(engine.url,), redis=redis_url, keep_alive_seconds=600
        )
        async with open_gateway(settings) as parts:
            server = asyncio.create_task(serving.serve(create_app(parts), listener, stop, drain_seconds=600))
            gateway.drain = lambda: stop.set() or server
            yield gateway
            await gateway.cleanups.aclose()
            await asyncio.wait_for(gateway.drain(), 30)


def send(gateway, data):
    client = socket.socket()
    gateway.cleanups.callback(client.close)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", int(gateway.url.rpartition(":")[2])))
    client.sendall(data)


def head(session):
    line = f"POST {session.path}/v1/chat/completions HTTP/1.1"
    return f"{line}\r\nHost: x\r\nContent-Length: {len(BODY)}\r\n\r\n".encode()


def over_http1(session):
    return head(session) + BODY


def over_http2(session):
    """With no session, only the greeting."""
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    if session:
        path = f"{session.path}/v1/chat/completions"
        connection.send_headers(
            1, {":method": "POST", ":scheme": "http", ":authority": "x", ":path": path}.items()
        )
        connection.send_data(1, BODY, end_stream=True)
    return connection.data_to_send()


async def stall(session, request, tokens=5000, **script):
    """Asks for a reply of 64 bytes a token, and reads none of it."""
    gateway = session.gateway
    ids = gateway.encode("=" * 64) * tokens + gateway.encode("<|im_end|>")
    gateway.engine.say(ids, per_event=500, **script)
    send(gateway, request(session))
    exchange = await gateway.engine.asked(len(gateway.engine.log) + 1)
    while len(exchange.ids) < 5000:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.1)
    return exchange


async def test_a_drain_waits_for_turns_and_for_nothing_else(gateway, session):
    send(gateway, over_http2(None))
    send(gateway, head(session))
    await stall(session, over_http1)
    await stall(session, over_http2)
    gateway.say("Slow.", hold=(hold := asyncio.Event()))
    asking = asyncio.create_task(session.chat([user("And you?")]))
    await gateway.engine.asked(3)
    drained = gateway.drain()
    await asyncio.sleep(0.6)
    assert not drained.done()
    hold.set()
    assert (await asking)["content"] == "Slow."
    assert (await asyncio.wait([drained], timeout=30))[0]


@pytest.mark.parametrize(
    ("request_of", "method", "route"), [(over_http1, "DELETE", ""), (over_http2, "POST", "/abort")]
)
async def test_the_end_of_a_session_frees_the_engine_behind_a_stalled_reader(
    gateway, session, request_of, method, route
):
    exchange = await stall(session, request_of, hold=asyncio.Event(), hold_after=5000)
    assert (await gateway.request(method, session.path + route)).status == 204
    await asyncio.wait_for(exchange.ended.wait(), 30)
    assert exchange.hung_up


async def test_a_deletion_on_another_replica_frees_the_engine_too(gateway, redis_url):
    # A short time to live brings the keep-alives close together.
    session = await gateway.session(ttl_seconds=2)
    exchange = await stall(session, over_http1, hold=asyncio.Event(), hold_after=5000)
    async with open_redis(redis_url) as store:
        await store.delete(session.session_id)
    await asyncio.wait_for(exchange.ended.wait(), 30)
    assert exchange.hung_up


async def test_a_balancer_that_asks_is_told_of_the_drain_on_an_open_port(gateway, session, monkeypatch):
    monkeypatch.setattr("gateway_service.runtime.serving.NOTICE_SECONDS", 0)
    asks = {"x-rollout-drain": "announce"}
    assert (await gateway.request("GET", "/healthz", headers=asks)).status == 200
    gateway.say("Slow.", hold=(hold := asyncio.Event()))
    asking = asyncio.create_task(session.chat([user("Hi.")]))
    await gateway.engine.asked()
    drained = gateway.drain()
    await asyncio.sleep(0.05)
    async with connect(gateway.url) as anew:
        assert (await anew.request("GET", "/healthz", headers=asks)).status == 404
        assert (await anew.request("GET", "/healthz")).status == 200
        assert (await anew.request("GET", "/readyz")).error["message"] == "This replica is draining."
    hold.set()
    assert (await asking)["content"] == "Slow."
    assert (await asyncio.wait([drained], timeout=30))[0]
