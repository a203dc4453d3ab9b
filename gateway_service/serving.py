"""Puts an ASGI app on a port."""

import asyncio
import signal
import socket
from typing import Any

import hypercorn.asyncio
from hypercorn.config import Config

from gateway_service.errors import StartupError

CLOSING_SECONDS = 5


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
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.backlog = 4096
    config.graceful_timeout = drain_seconds
    # Longer than clients and balancers keep an idle connection, so that they are the ones to close it.
    config.keep_alive_timeout = 120
    config.keep_alive_max_requests = 2**31
    config.include_server_header = config.include_date_header = False
    config.loglevel = "WARNING"
    server = asyncio.create_task(hypercorn.asyncio.serve(app, config, shutdown_trigger=stop.wait))
    stopping = asyncio.create_task(stop.wait())
    try:
        await asyncio.wait((server, stopping), return_when=asyncio.FIRST_COMPLETED)
        # Hypercorn waits with no limit for a connection that outlives its cancellation.
        if (await asyncio.wait((server,), timeout=drain_seconds + CLOSING_SECONDS))[0]:
            server.result()
    finally:
        server.cancel()
        stopping.cancel()
