"""Puts an ASGI app on a port, in one process or in several that start and stop together."""

import asyncio
import math
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import hypercorn.asyncio
from hypercorn.config import Config

from gateway_service.errors import StartupError
from gateway_service.runtime.connections import adapt_connections
from gateway_service.runtime.draining import InFlight, Notice
from gateway_service.runtime.telemetry import SHARED_FOLDER_VARIABLE

CLOSING_SECONDS = 1
# A balancer sends requests until its next check, which deploy/haproxy.cfg makes within 4 s.
NOTICE_SECONDS = 5
MACOS_OPEN_FILES = 10_240
ACCEPTS_A_PASS = 16


def allow_open_files() -> int:
    """Raises the soft limit, which is 1,024 as a rule, and gives it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, and has one.
    most = max(soft, MACOS_OPEN_FILES) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    return most


def listen(host: str, port: int) -> socket.socket:
    """Takes the port before the slow parts of start-up, so that a port in use fails at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise StartupError(f"Cannot listen on {host}:{port} ({error}). Change --host or --port.") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def stop_signal() -> asyncio.Event:
    """An event that SIGINT or SIGTERM sets."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def serve(app: Any, listener: socket.socket, stop: asyncio.Event, *, drain_seconds: float) -> None:
    """Serves until `stop` is set, then lets the requests in flight finish. It closes the listener."""
    allow_open_files()
    adapt_connections()
    config = Config()
    # In one pass, uvloop accepts one connection for each descriptor. On a busy replica, a health check
    # behind a burst of new agents would wait for hundreds of slow passes, and the replica look frozen.
    config.bind = [f"fd://{os.dup(listener.fileno())}" for _ in range(ACCEPTS_A_PASS)]
    listener.close()
    config.backlog = 4096
    # Hypercorn waits for connections, even idle and stalled ones, so the drain is timed here.
    config.graceful_timeout = math.inf
    # Longer than clients and balancers keep an idle connection, so that they are the ones to close it.
    config.keep_alive_timeout = 120
    config.keep_alive_max_requests = 2**31
    config.include_server_header = config.include_date_header = False
    config.loglevel = "WARNING"
    notice, close_port = Notice(app, stop), asyncio.Event()
    requests: Any = InFlight(notice)
    server = asyncio.create_task(hypercorn.asyncio.serve(requests, config, shutdown_trigger=close_port.wait))
    stopping = asyncio.create_task(stop.wait())
    try:
        await asyncio.wait((server, stopping), return_when=asyncio.FIRST_COMPLETED)
        deadline = asyncio.get_running_loop().time() + drain_seconds
        if notice.is_expected and not server.done():
            await _drain_with_open_port(requests, deadline)
        close_port.set()
        await _drain(server, requests, deadline)
    finally:
        server.cancel()
        stopping.cancel()


async def _drain_with_open_port(requests: InFlight, deadline: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            await asyncio.sleep(NOTICE_SECONDS)
            await requests.finished_or_stalled()


async def _drain(server: asyncio.Task[None], requests: InFlight, deadline: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            # A request that arrived with the signal is in flight only a moment later.
            await asyncio.wait((server,), timeout=CLOSING_SECONDS)
            await requests.finished_or_stalled()
            await asyncio.wait((server,), timeout=CLOSING_SECONDS)
    if server.done():
        server.result()
        return
    server.cancel()
    await requests.cut_off()
    await asyncio.wait((server,), timeout=CLOSING_SECONDS)
    # Hypercorn waits with no limit for a connection that outlives its cancellation.
    server.cancel()
    await asyncio.gather(server, return_exceptions=True)


def run_processes(count: int, work: Callable[[socket.socket], None], listener: socket.socket) -> None:
    """When one process ends the rest drain, so that whatever runs the replica can start it again."""
    spawn = multiprocessing.get_context("spawn")
    complaints, complain = spawn.Pipe(duplex=False)
    processes = [spawn.Process(target=_process, args=(work, listener, complain)) for _ in range(count)]

    def stop(*_: object) -> None:
        for process in processes:
            process.terminate()

    with tempfile.TemporaryDirectory(prefix="rollout-gateway-metrics-") as folder:
        os.environ[SHARED_FOLDER_VARIABLE] = folder
        for process in processes:
            process.start()
        # Held open here, the port would go on taking connections while the processes drain.
        listener.close()
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)
        wait([process.sentinel for process in processes])
        stop()
        for process in processes:
            process.join()
    if complaints.poll():
        raise StartupError(complaints.recv())
    if failed := [process.exitcode for process in processes if process.exitcode not in (0, -signal.SIGTERM)]:
        sys.exit(f"A worker process ended with status {failed[0]}.")


def _process(
    work: Callable[[socket.socket], None], listener: socket.socket, complain: "Connection[str, str]"
) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        work(listener)
    except StartupError as error:
        complain.send(str(error))


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
