"""Runs the embedded engine until it is told to stop."""

import asyncio
import ipaddress
import socket

import torch

from gateway_service.local_engine.app import create_app
from gateway_service.local_engine.engine import Engine
from gateway_service.local_engine.process import READY
from gateway_service.serving import serve, stop_signal, url_of


async def run(
    listener: socket.socket,
    model: str,
    *,
    context_length: int | None,
    threads: int | None,
    api_key: str | None,
    admin_key: str | None,
) -> None:
    if threads:
        torch.set_num_threads(threads)
    engine = Engine(model, context_length)
    local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    app = create_app(engine, api_key=api_key, admin_key=admin_key, local=local)
    stop = stop_signal()
    print(f"{READY}{url_of(listener)} with {model}, {engine.context_length} tokens of context", flush=True)
    async with asyncio.TaskGroup() as tasks:
        stepping = tasks.create_task(engine.scheduler.run())
        await serve(app, listener, stop, drain_seconds=1)
        stepping.cancel()
