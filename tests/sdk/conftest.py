import asyncio
import os
import subprocess
import sys

import pytest

from client_sdk import GatewayClient
from tests.sdk.agents import ADMIN_KEY, REPLY


@pytest.fixture(scope="package")
async def shared_gateway(start_gateway, redis_url):
    # A database of its own, since these tests count the sessions that are left.
    async with start_gateway("smollm2", redis=f"{redis_url}/9", admin_key=ADMIN_KEY) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    """Says REPLY to everything."""
    engine, ids = shared_gateway.engine, shared_gateway.encode(f"{REPLY}<|im_end|>")
    engine.script, engine.version = lambda body: ids, "default"
    engine.queue.clear()
    engine.log.clear()
    return shared_gateway


@pytest.fixture
async def client(gateway):
    """Fails the test that leaves a session behind."""
    async with GatewayClient(gateway.url, ADMIN_KEY) as client:
        yield client
        left = await client.list_sessions()
        for session in left:
            await gateway.request("DELETE", f"/sessions/{session.session_id}")
        assert left == []


class CommandLine:
    def __init__(self, folder, url):
        self.folder = folder
        self.env = os.environ | {"GATEWAY_URL": url, "GATEWAY_ADMIN_KEY": ADMIN_KEY}

    def start(self, *words):
        command = [sys.executable, "-m", "gateway_service", *map(str, words)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.folder, env=self.env, text=True, **pipes)

    async def ended(self, process):
        output, _ = await asyncio.to_thread(process.communicate, timeout=120)
        return process.returncode, output

    async def __call__(self, *words):
        return await self.ended(self.start(*words))


@pytest.fixture
def cli(gateway, client, tmp_path):
    return CommandLine(tmp_path, gateway.url)
