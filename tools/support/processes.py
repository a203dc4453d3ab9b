"""Child processes for tests and benchmarks, on loopback."""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import aiohttp

COMMAND = [sys.executable, "-m", "gateway_service"]
UNASSIGNED_PORTS = range(10_000, 22_000)  # Redis Cluster also takes the port that is 10,000 higher.


def free_port():
    """Not one of those that the system hands out, which another server could get before ours starts."""
    for port in random.SystemRandom().sample(UNASSIGNED_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"No port is free in {UNASSIGNED_PORTS}")


class ServeProcess:
    """`rollout-gateway serve FLAGS`, on a port that it keeps over restarts."""

    def __init__(self, *flags, port=None, env=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = [*COMMAND, "serve", "--port", str(self.port), *map(str, flags)]
        self.env = os.environ | (env or {})
        self.process = None
        self._folder = tempfile.TemporaryDirectory()
        self.log = Path(self._folder.name) / "log"

    async def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=self.env)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(1)) as http, asyncio.timeout(300):
            while self.process.poll() is None:
                try:
                    async with http.get(f"{self.url}/healthz"):
                        return self
                except (aiohttp.ClientError, TimeoutError):
                    await asyncio.sleep(0.05)
        raise RuntimeError(f"The gateway did not start:\n{self.log.read_text()}")

    async def ended(self):
        return await asyncio.to_thread(self.process.wait, 120)

    async def kill(self):
        self.process.kill()
        await self.ended()

    def events(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]

    async def __aenter__(self):
        try:
            return await self.start()
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_):
        await self.kill()
        self._folder.cleanup()
