"""Agents are served where nothing can be learnt of their connections."""

import asyncio
import errno
import socket

import hypercorn.asyncio
import pytest
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.config import Config

from gateway_service.http.app import create_app
from gateway_service.runtime import serving
from gateway_service.runtime.gateway import open_gateway
from gateway_service.runtime.peer import Peer
from gateway_service.settings import Settings
from tools.support.gateway import connect, user
from tools.support.models import model_folder
from tools.support.scripted_engine import ScriptedEngine


async def test_the_app_runs_under_a_plain_asgi_server(monkeypatch):
    monkeypatch.setattr("hypercorn.asyncio.run.TCPServer", TCPServer)
    listener, stop, config = serving.listen("127.0.0.1", 0), asyncio.Event(), Config()
    url = serving.url_of(listener)
    config.bind = [f"fd://{listener.detach()}"]
    async with (
        ScriptedEngine() as engine,
        open_gateway(Settings(model=str(model_folder("qwen3")), engines=(engine.url,))) as parts,
        asyncio.TaskGroup() as tasks,
    ):
        tasks.create_task(hypercorn.asyncio.serve(create_app(parts), config, shutdown_trigger=stop.wait))
        async with connect(url, engine) as gateway:
            for path in ("/healthz", "/readyz"):
                assert (await gateway.request("GET", path)).status == 200
            gateway.say("Hello.")
            assert (await (await gateway.session()).chat([user("Hi.")]))["content"] == "Hello."
        stop.set()


class Blank(socket.socket):
    """As in older releases of gVisor."""

    def getsockopt(self, level, option, size):
        return bytes(size)


class Refusing(socket.socket):
    def getsockopt(self, *_):
        raise OSError(errno.ENOPROTOOPT, "Protocol not available")


@pytest.mark.parametrize("kind", [Blank, Refusing])
async def test_no_agent_has_left_where_the_kernel_does_not_tell(kind):
    with kind() as connection:
        assert not await Peer(connection).has_left()
