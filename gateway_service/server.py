"""Runs a gateway: inside a program, or as the `serve` command with its worker processes."""

import asyncio
import gc
import ipaddress
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import structlog
import uvloop

from gateway_service.errors import StartupError
from gateway_service.http.app import create_app
from gateway_service.local_engine.process import DEFAULT_MODEL, embedded_engine
from gateway_service.runtime import serving
from gateway_service.runtime.gateway import Gateway, open_gateway
from gateway_service.runtime.serving import run_processes
from gateway_service.runtime.telemetry import configure_logging
from gateway_service.settings import Settings

log = structlog.get_logger()

IN_MEMORY = "in memory: lost when this process ends (see --redis)"
# An agent with a turn in flight takes its own connection and one to an engine. Redis takes most of the spare.
FILES_AN_AGENT, SPARE_FILES = 2, 128


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[str]:
    """A gateway on the caller's event loop. Gives its URL."""
    with _listen(settings) as listener:
        url, stop = serving.url_of(listener), asyncio.Event()
        async with open_gateway(settings) as gateway:
            server = asyncio.create_task(serving.serve(create_app(gateway), listener, stop, drain_seconds=1))
            try:
                yield url
            finally:
                stop.set()
                await server


def serve(settings: Settings, *, embed_engine: bool, lora_paths: Mapping[str, str] | None = None) -> None:
    """Serves until SIGINT or SIGTERM, then lets the turns in flight finish."""
    if settings.workers > 1 and not settings.redis:
        raise StartupError("--workers above 1 needs --redis, since processes share sessions only through it.")
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings))
        if embed_engine:
            model = settings.model or DEFAULT_MODEL
            engine = embedded_engine(model, context_length=settings.context_length, lora_paths=lora_paths)
            url = stack.enter_context(engine)
            settings = replace(settings, model=model, engines=(url,))
        if settings.workers > 1:
            run_processes(settings.workers, partial(_work, settings), listener)
        else:
            _work(settings, listener)


def _listen(settings: Settings) -> socket.socket:
    listener = serving.listen(settings.host, settings.port)
    if settings.admin_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        listener.close()
        raise StartupError(f"--host {settings.host} reaches beyond this machine, so it needs --admin-key.")
    return listener


def _work(settings: Settings, listener: socket.socket) -> None:
    async def main() -> None:
        async with open_gateway(settings) as gateway:
            stop = serving.stop_signal()
            asyncio.get_running_loop().set_exception_handler(_unless_cancelled)
            _announce(gateway, serving.url_of(listener))
            # What start-up built stays for good; the collector need not walk it again.
            gc.freeze()
            # Nearly all that a request makes is freed by its end, so most passes would find nothing.
            gc.set_threshold(20_000)
            # Each system call of the event loop waits this long for a thread that is busy with a large input.
            sys.setswitchinterval(0.0005)
            await serving.serve(create_app(gateway), listener, stop, drain_seconds=settings.drain_seconds)

    configure_logging(settings.log_level)
    uvloop.run(main())


def _unless_cancelled(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Some releases of Python print a traceback for each connection that the end of a drain cuts off."""
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


def _announce(gateway: Gateway, url: str) -> None:
    open_files = serving.allow_open_files()
    log.info(
        "serving",
        url=url,
        model=gateway.model,
        context_length=gateway.context_length,
        reply_format=gateway.codec.reply_format,
        engines=len(gateway.engines.workers()),
        sessions="in Redis" if gateway.settings.redis else IN_MEMORY,
        authentication=gateway.settings.admin_key is not None,
        open_files=open_files,
        max_agents=max(0, open_files - SPARE_FILES) // FILES_AN_AGENT,
        remarks=gateway.codec.remarks,
    )
