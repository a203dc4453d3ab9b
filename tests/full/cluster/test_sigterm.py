"""SIGTERM to a real process, with its default times and the kernel's own buffers."""

import asyncio

from tests.gateway.test_stalled_clients import head, over_http1, over_http2, send, stall
from tools.support.gateway import connect
from tools.support.models import model_folder
from tools.support.processes import ServeProcess
from tools.support.scripted_engine import ScriptedEngine


async def test_idle_and_stalled_clients_do_not_keep_the_process():
    async with (
        ScriptedEngine(model=str(model_folder("qwen3"))) as engine,
        ServeProcess("--engine", engine.url) as process,
        connect(process.url, engine) as gateway,
    ):
        session = await gateway.session()
        send(gateway, over_http2(None))
        send(gateway, head(session))
        for request in (over_http1, over_http2):
            await stall(session, request, tokens=100_000)
        process.process.terminate()
        assert await asyncio.wait_for(process.ended(), 60) == 0
        assert {event["event"] for event in process.events()} <= {"serving", "turn"}
