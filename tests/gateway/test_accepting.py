import asyncio
import socket
from contextlib import ExitStack

import uvloop
from starlette.applications import Starlette

from gateway_service.runtime import serving

BURST = 160


async def passes_until_answered():
    listener, stop = serving.listen("127.0.0.1", 0), asyncio.Event()
    with ExitStack() as stack:
        *_, check = [
            stack.enter_context(socket.create_connection(listener.getsockname())) for _ in range(BURST)
        ]
        check.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
        check.setblocking(False)
        server = asyncio.create_task(serving.serve(Starlette(), listener, stop, drain_seconds=1))
        answer, passes = asyncio.create_task(asyncio.get_running_loop().sock_recv(check, 1)), 0
        while not answer.done():
            passes += 1
            await asyncio.sleep(0)
    stop.set()
    await server
    return passes


async def test_a_health_check_does_not_wait_a_pass_of_the_loop_for_each_connection_before_it():
    assert await asyncio.to_thread(uvloop.run, passes_until_answered()) < BURST / 3
